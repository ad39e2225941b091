import os, tempfile, torch
from torch.distributed.tensor import DTensor, Partial, init_device_mesh
def f(x0):
    y = torch.nn.functional.one_hot(x0, num_classes=-1)
    return [y]
def main(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    x0 = torch.tensor([7, 0])
    dx0 = DTensor.from_local([torch.tensor([-11, 0]), torch.tensor([7, -8])][rank], mesh, [Partial("max")])
    for sharded, unsharded in zip(f(dx0), f(x0)):
        torch.testing.assert_close(sharded.full_tensor(), unsharded)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
torch.multiprocessing.start_processes(main, [tempfile.mktemp()], 2, start_method="fork")
