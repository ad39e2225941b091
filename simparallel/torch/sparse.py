"""Gloo's all_reduce of a sparse tensor, as DDP needs it for a sparse embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from simparallel.ranks.posts import Request
from simparallel.torch.communicator import Communicator
from simparallel.torch.work import Work


def all_reduce(communicator: Communicator, tensor: Tensor, op: str) -> Work:
    """The dense sum, kept at the indices that any rank has."""
    if communicator.is_nccl or op != "sum":
        raise RuntimeError("Only Gloo reduces a sparse tensor, and only with ReduceOp.SUM.")
    total = tensor.detach().to_dense()
    present = torch.zeros(tensor.shape[: tensor.sparse_dim()], dtype=torch.uint8)
    present[tuple(tensor._indices())] = 1
    calls = [
        communicator.call(Request("all_reduce", name), [x], [x], model=x, asynchronous=False)
        for name, x in (("sum", total), ("max", present))
    ]

    def store() -> None:
        indices = present.nonzero().T
        values = total[tuple(indices)]
        summed = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(summed.coalesce())

    return Work(calls, [tensor], after=store)
