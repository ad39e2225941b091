import os, tempfile, torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
def f(x0):
    y = torch.cumsum(x0, -2)
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([[[2.0], [1.0]]], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Shard(1)], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0), f(x0)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
