import os, tempfile, torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
def f(x0):
    y = torch.t(x0)
    y = y.redistribute(placements=[Replicate(), _StridedShard(0, split_factor=4)]) if isinstance(y, DTensor) else y
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=6)
    mesh = init_device_mesh("cpu", (3, 2))
    x0 = torch.tensor([-3.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Shard(0), Shard(0)], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0), f(x0)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 6, start_method="fork")
