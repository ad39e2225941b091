import os, tempfile, torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
def f(x0, x1, g):
    y = torch.nn.functional.embedding(x1, x0, padding_idx=-1, max_norm=None, norm_type=2.0, scale_grad_by_freq=True, sparse=False)
    return [y, *torch.autograd.grad(y, [x0], g, materialize_grads=True)]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([[-1.0], [-2.0]], dtype=torch.float64).requires_grad_()
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Replicate()], src_data_rank=None).requires_grad_()
    x1 = torch.tensor([[0], [0]])
    dx1 = distribute_tensor(x1.detach().clone(), mesh, [Shard(0)], src_data_rank=None)
    g = torch.tensor([[[1.0]], [[-2.0]]], dtype=torch.float64)
    dg = distribute_tensor(g.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dx1, dg), f(x0, x1, g)):
        whole = sharded.full_tensor() if isinstance(sharded, DTensor) else sharded
        torch.testing.assert_close(whole, unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
