import os, tempfile, torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
def f(x0, x1, g):
    y = torch.nn.functional.mse_loss(x0, x1)
    return [y, *torch.autograd.grad(y, [x1], g, materialize_grads=True)]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([[1.0]], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    x1 = torch.tensor([[1.0, -1.0]], dtype=torch.float64).requires_grad_()
    dx1 = distribute_tensor(x1.detach().clone(), mesh, [Shard(1)], src_data_rank=None).requires_grad_()
    g = torch.tensor(1.0, dtype=torch.float64)
    dg = distribute_tensor(g.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dx1, dg), f(x0, x1, g)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
