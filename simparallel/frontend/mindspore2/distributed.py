"""`mindspore.mint.distributed`: hand-written collectives that write into their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from simparallel.frontend import communication, ops
from simparallel.frontend.mindspore2 import comm_func
from simparallel.frontend.mindspore2.comm_func import WORLD, Handle, fitting, handle
from simparallel.tracing.tensor import Tensor

_NAMES = """
    ReduceOp all_gather all_gather_into_tensor all_reduce all_to_all_single barrier broadcast
    destroy_process_group get_rank get_world_size init_process_group is_initialized new_group recv
    reduce_scatter_tensor send
"""
__all__ = _NAMES.split()

ReduceOp = ops.ReduceOp


def init_process_group(backend: str = "hccl", *, world_size: int = -1, rank: int = -1) -> None:
    communication.init(backend)
    if world_size not in (-1, get_world_size()) or (rank != -1 and rank != get_rank()):
        raise ValueError(f"This is rank {get_rank()} of {get_world_size()}.")


def is_initialized() -> bool:
    return communication.GlobalComm.INITED


def destroy_process_group() -> None:
    communication.release()


def get_rank(group: str | None = None) -> int:
    return communication.get_rank(group or WORLD)


def get_world_size(group: str | None = None) -> int:
    return communication.get_group_size(group or WORLD)


def new_group(ranks: list[int] | None = None) -> str:
    """The name of the group of these ranks, in ascending order."""
    if ranks is None:
        return WORLD
    name = f"ranks {sorted(ranks)}"
    communication.create_group(name, sorted(ranks))
    return name


def _write(target: Tensor, result: Tensor, name: str) -> None:
    ops.Assign()(target, fitting(result, target, name))


def all_reduce(
    tensor: Tensor, op: str = "sum", group: str | None = None, async_op: bool = False
) -> Handle | None:
    _write(tensor, ops.AllReduce(op, group or WORLD)(tensor), "all_reduce")
    return handle(async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: str | None = None, async_op: bool = False
) -> Handle | None:
    joined = ops.AllGather(group or WORLD)(input_tensor)
    stacked = output_tensor.shape[1:] == input_tensor.shape
    _write(
        output_tensor, joined.reshape(-1, *input_tensor.shape) if stacked else joined, "all_gather"
    )
    return handle(async_op)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: str | None = None, async_op: bool = False
) -> Handle | None:
    parts = ops.Unstack()(ops.AllGather(group or WORLD)(tensor.expand_dims(0)))
    for target, part in zip(tensor_list, parts, strict=True):
        _write(target, part, "all_gather")
    return handle(async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: str = "sum", group: str | None = None, async_op: bool = False
) -> Handle | None:
    _write(output, ops.ReduceScatter(op, group or WORLD)(input), "reduce_scatter_tensor")
    return handle(async_op)


def broadcast(
    tensor: Tensor, src: int, group: str | None = None, async_op: bool = False
) -> Handle | None:
    _write(tensor, comm_func.broadcast(tensor, src, group or WORLD), "broadcast")
    return handle(async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    group: str | None = None,
    async_op: bool = False,
) -> Handle | None:
    sizes = output_split_sizes, input_split_sizes
    result, _ = comm_func.all_to_all_single_with_output_shape(output, input, *sizes, group)
    if result.size:  # a rank may be sent no rows
        _write(output, result, "all_to_all_single")
    return handle(async_op)


def barrier(group: str | None = None, async_op: bool = False) -> Handle | None:
    comm_func.barrier(group or WORLD)
    return handle(async_op)


def send(tensor: Tensor, dst: int = 0, group: str | None = None, tag: int = 0) -> None:
    comm_func.send(tensor, dst, tag=tag)


def recv(tensor: Tensor, src: int = 0, group: str | None = None, tag: int = 0) -> int:
    _write(tensor, comm_func.recv(tensor, src, tag=tag), "recv")
    return 0
