import os, tempfile, torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
def f(x0, x1, x2):
    y = x0.clone().addmv_(x1, x2, beta=0.2, alpha=0.6)
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([1.0, -1.0, -2.0], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    x1 = torch.tensor([[2.0, 1.0, -4.0], [3.0, -1.0, 4.0], [-2.0, -5.0, -3.0]], dtype=torch.float64)
    dx1 = distribute_tensor(x1.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    x2 = torch.tensor([3.0, 2.0, 1.0], dtype=torch.float64)
    dx2 = distribute_tensor(x2.detach().clone(), mesh, [Shard(0)], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dx1, dx2), f(x0, x1, x2)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
