"""`mindspore.communication.comm_func`: hand-written collectives that return (result, handle)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.frontend import communication, launched, ops
from simparallel.frontend.communication import GlobalComm, for_comm
from simparallel.host.types import Array
from simparallel.tracing.comm import Comm, running, with_local_gradient
from simparallel.tracing.tensor import Tensor

_NAMES = """
    all_gather_into_tensor all_reduce all_to_all_single_with_output_shape barrier broadcast recv
    reduce_scatter_tensor send
"""
__all__ = _NAMES.split()

WORLD = GlobalComm.WORLD_COMM_GROUP


class Handle:
    """What an asynchronous call returns. The call has finished already."""

    def wait(self) -> None:
        """It returns at once."""


def handle(async_op: bool) -> Handle | None:
    return Handle() if async_op else None


def _comm(name: str) -> Comm:
    comm = running.get()
    if comm is None:
        raise Unsupported(f"{name} runs once per rank: only in sp.spmd or `simparallel run`.")
    return comm


def all_reduce(tensor: Tensor, op: str = "sum", group: str = WORLD, async_op: bool = False) -> Any:
    return ops.AllReduce(op, group)(tensor), handle(async_op)


def all_gather_into_tensor(tensor: Tensor, group: str = WORLD, async_op: bool = False) -> Any:
    return ops.AllGather(group)(tensor), handle(async_op)


def reduce_scatter_tensor(
    tensor: Tensor, op: str = "sum", group: str = WORLD, async_op: bool = False
) -> Any:
    return ops.ReduceScatter(op, group)(tensor), handle(async_op)


def broadcast(tensor: Tensor, src: int = 0, group: str = WORLD) -> Any:
    """The tensor of the rank `src`, which is counted among all ranks."""
    root = communication.get_group_rank_from_world_rank(src, group)
    return ops.Broadcast(root, group)((tensor,))[0]


def barrier(group: str = WORLD) -> None:
    _comm("barrier").barrier(for_comm(group))


def send(tensor: Tensor, dst: int = 0, group: str = WORLD, tag: int = 0) -> None:
    _comm("send").send(tensor, dst, tag=tag)


def recv(tensor: Tensor, src: int = 0, group: str = WORLD, tag: int = 0) -> Any:
    """What the rank `src` has sent, which must have the shape and dtype of `tensor`."""
    return fitting(_comm("recv").recv(src, tag=tag), tensor, "recv")


def fitting(result: Tensor, model: Tensor, name: str) -> Tensor:
    if (result.shape, result.dtype) != (model.shape, model.dtype):
        raise ValueError(
            f"{name} gives {result.dtype}{list(result.shape)}, where "
            f"{model.dtype}{list(model.shape)} is expected."
        )
    return result


def all_to_all_single_with_output_shape(
    output_shape: Any,
    tensor: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: str | None = None,
    async_op: bool = False,
) -> Any:
    """Sends each member a run of rows, and joins those that come. The runs may be uneven."""
    name, rank = "all_to_all_single", launched.rank
    comm = _comm(name)
    if rank is None:
        raise Unsupported(f"{name} runs only in `simparallel run`.")
    members = comm.ranks(for_comm(group or WORLD))
    rows = getattr(output_shape, "shape", output_shape)[0]
    sent = _runs(input_split_sizes, len(tensor), len(members))
    expected = _runs(output_split_sizes, rows, len(members))

    def exchange(data: Array, sends: list[int], receives: list[int]) -> Array:
        each = math.prod(data.shape[1:])
        splits = tuple([n * each for n in sends]), tuple([n * each for n in receives])
        return np.reshape(rank.line.exchange(data, members, splits), (-1, *data.shape[1:]))

    result = with_local_gradient(
        comm,
        name,
        tensor,
        forward=lambda data: exchange(data, sent, expected),
        backward=lambda data, result, upstream: exchange(upstream, expected, sent),
    )
    return result, handle(async_op)


def _runs(sizes: Sequence[int] | None, rows: int, count: int) -> list[int]:
    runs = [rows // count] * count if sizes is None else list(map(int, sizes))
    if len(runs) != count or sum(runs) != rows or min(runs) < 0:
        raise ValueError(f"{count} split sizes must add up to {rows} rows, and {runs} do not.")
    return runs
