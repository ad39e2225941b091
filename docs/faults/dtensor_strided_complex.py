import os, tempfile, torch
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
def f(x0, g):
    y = x0.cfloat(memory_format=torch.channels_last).imag
    return [y, *torch.autograd.grad(y, [x0], g, materialize_grads=True)]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([[[[1.0, 3.0, -1.0, 2.0]]]], dtype=torch.float64).requires_grad_()
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Replicate()], src_data_rank=None).requires_grad_()
    g = torch.tensor([[[[-2.0, 1.0, -1.0, 2.0]]]])
    dg = distribute_tensor(g.detach().clone(), mesh, [_StridedShard(3, split_factor=2)], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dg), f(x0, g)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
