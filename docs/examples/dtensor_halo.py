"""Does DTensor exchange a halo when a convolution's input is split by rows?

PyTorch 2.13.0 does not, mislabels the result, and raises no error.
Run: python docs/examples/dtensor_halo.py
"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.functional import conv2d
from torch_threads import on_ranks

import simparallel as sp
from simparallel.adapters import dtensor

torch.manual_seed(0)
x, weight, bias = torch.randn(8, 2, 32, 32), torch.randn(2, 2, 3, 3), torch.randn(2)
expected = conv2d(x, weight, bias, padding=1)


def verdict(dim: int) -> str:
    mesh = init_device_mesh("cpu", (8,))
    parameters = [distribute_tensor(p, mesh, [Replicate()]) for p in (weight, bias)]
    try:
        y = conv2d(distribute_tensor(x, mesh, [Shard(dim)]), *parameters, padding=1)
    except (RuntimeError, NotImplementedError) as error:
        return f"no bug: this version refuses the split ({error})"
    try:
        dtensor.check(y, expected)
    except sp.Mismatch as error:
        loss = (y * y).sum().full_tensor() / expected.square().sum() - 1
        return f"BUG. {error} The loss sum(y^2) is off by {loss:.1%}."
    return "right" if dim == 0 else "right: this version has fixed the bug"


if __name__ == "__main__":
    print(f"torch {torch.__version__}, split by batch:", on_ranks(8, lambda: verdict(0))[0])
    print(f"torch {torch.__version__}, split by rows:", on_ranks(8, lambda: verdict(2))[0])
