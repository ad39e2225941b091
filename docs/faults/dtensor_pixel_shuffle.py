import os, tempfile, torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
def f(x0):
    y = torch.nn.functional.pixel_shuffle(x0, upscale_factor=2)
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    mesh = init_device_mesh("cpu", (3,))
    x0 = torch.tensor([[[[1.0], [3.0], [11.0], [16.0]], [[9.0], [15.0], [2.0], [12.0]], [[13.0], [4.0], [14.0], [5.0]], [[8.0], [7.0], [6.0], [10.0]]]], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Shard(2)], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0), f(x0)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 3, start_method="fork")
