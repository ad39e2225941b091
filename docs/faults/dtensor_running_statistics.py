import os, tempfile, torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
def f(x0, x1, x2, x3, x4):
    torch.nn.functional.batch_norm(x0, x1, x2, x3, x4, training=True); y = torch.nn.functional.batch_norm(x0, x1, x2, x3, x4, training=False)
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
    dx0 = distribute_tensor(x0.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    x1 = torch.tensor([1.0], dtype=torch.float64)
    dx1 = distribute_tensor(x1.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    x2 = torch.tensor([1.0], dtype=torch.float64)
    dx2 = distribute_tensor(x2.detach().clone(), mesh, [Shard(0)], src_data_rank=None); x3 = torch.tensor([-1.0], dtype=torch.float64); dx3 = distribute_tensor(x3.detach().clone(), mesh, [Replicate()], src_data_rank=None); x4 = torch.tensor([-1.0], dtype=torch.float64); dx4 = distribute_tensor(x4.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dx1, dx2, dx3, dx4), f(x0, x1, x2, x3, x4)):
        whole = sharded.full_tensor() if isinstance(sharded, DTensor) else sharded
        torch.testing.assert_close(whole, unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
