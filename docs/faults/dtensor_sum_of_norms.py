import os, tempfile, torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
def f(x0, x1):
    y = torch.nn.functional.pairwise_distance(x0, x1)
    y = torch.einsum('i->', [y])
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([[-1.0]], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    x1 = torch.tensor([[-3.0, -1.0], [-2.0, -4.0]], dtype=torch.float64)
    dx1 = distribute_tensor(x1.detach().clone(), mesh, [Shard(1)], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dx1), f(x0, x1)):
        whole = sharded.full_tensor() if isinstance(sharded, DTensor) else sharded
        torch.testing.assert_close(whole, unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
