import os, tempfile, torch
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor, init_device_mesh
def f(x0, x1):
    y = torch.nn.functional.l1_loss(x0, x1, reduction='none')
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([-2])
    dx0 = DTensor.from_local([torch.tensor([-12]), torch.tensor([10])][rank], mesh, [Partial("sum")])
    x1 = torch.tensor([0])
    dx1 = distribute_tensor(x1.detach().clone(), mesh, [Replicate()], src_data_rank=None)
    for sharded, unsharded in zip(f(dx0, dx1), f(x0, x1)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
