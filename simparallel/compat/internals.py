"""The private helpers of `mindspore.parallel` that scripts and tests call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.errors import missing_name
from simparallel.frontend import context
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh
from simparallel.tracing.tensor import Tensor


def _reset_op_id() -> None:
    """Operators are numbered afresh in every trace, so there is no counter to reset."""


def _layout(dev_mat: Sequence[int], tensor_map: Sequence[int]) -> Layout:
    """A tensor map numbers the axes of the device matrix from the right, and -1 is no axis."""
    mesh = Mesh({str(len(dev_mat) - 1 - axis): size for axis, size in enumerate(dev_mat)})
    return mesh.layout(*[None if axis == -1 else str(axis) for axis in tensor_map])


def _rank() -> int:
    return int(context.get_auto_parallel_context("global_rank"))


def _load_tensor(tensor: Tensor, dev_mat: Sequence[int], tensor_map: Sequence[int]) -> Tensor:
    """The slice that `global_rank` holds."""
    return Tensor(tensor.asnumpy()[_layout(dev_mat, tensor_map).box(tensor.shape, _rank())])


def _reshape_param_data(data: Tensor, dev_mat: Sequence[int], tensor_map: Sequence[int]) -> Tensor:
    """The whole tensor, from every rank's slice joined along dimension 0."""
    layout = _layout(dev_mat, tensor_map)
    slices = np.split(data.asnumpy(), len(layout.ranks))
    whole = np.empty(np.multiply(slices[0].shape, layout.splits), data.dtype)
    for rank in reversed(layout.ranks):
        whole[layout.box(whole.shape, rank)] = slices[rank]
    return Tensor(whole)


def _to_full_shapes(shapes: Sequence[Sequence[int]], device_num: int) -> list[tuple[int, ...]]:
    """The global shapes of one rank's batches."""
    return [(batch * device_num, *rest) for batch, *rest in shapes]


def _to_full_tensor(
    elem: Any, global_device_num: int, global_rank: int, scaling_sens: float | None = None
) -> tuple[Tensor, ...]:
    """One rank's batches in their place within zeros of the global shape, then `scaling_sens`."""
    found = []
    for batch in elem if isinstance(elem, tuple | list) else (elem,):
        blocks = np.zeros((global_device_num, *batch.shape), batch.dtype)
        blocks[global_rank] = batch.asnumpy()
        found.append(Tensor(np.concatenate(blocks)))
    return (*found, Tensor(scaling_sens, np.float32)) if scaling_sens else tuple(found)


def _infer_rank_list(
    train_map: Mapping[str, Any], predict_map: Mapping[str, Any] | None = None
) -> dict[str, tuple[list[int], bool]]:
    """The ranks whose saved slices `global_rank` needs, and whether that is just its own slice."""
    found = {}
    for name, (dev_mat, tensor_map, *_) in train_map.items():
        saved = _layout(dev_mat, tensor_map)
        holders = [saved.blocks.index(block) for block in sorted(set(saved.blocks))]
        if not predict_map:
            found[name] = sorted(holders), False
        elif name in predict_map:
            wanted = _layout(*predict_map[name][:2])
            if wanted.splits == saved.splits:
                found[name] = [holders[wanted.blocks[_rank()]]], True
            else:
                found[name] = sorted(holders), False
    return found


class _AutoParallelContext:
    """The parallel context as an object, with `get_x` and `set_x` for each option x."""

    def set_enable_all_reduce_fusion(self, enable_all_reduce_fusion: bool) -> None:
        """Accepted without effect: fusing collectives changes no result."""

    def get_all_reduce_fusion_split_indices(self) -> list[int]:
        return list(context.get_auto_parallel_context("all_reduce_fusion_config"))

    def __getattr__(self, name: str) -> Any:
        verb, _, key = name.partition("_")
        if verb == "get" and key.endswith("_is_set"):
            return lambda: key.removesuffix("_is_set") in context._given
        if verb not in ("get", "set") or key not in (*context._parallel, "full_batch"):
            raise missing_name("auto_parallel_context()", name)
        if verb == "get":
            return functools.partial(context.get_auto_parallel_context, key)
        return lambda value: context.set_auto_parallel_context(**{key: value})


auto_parallel_context = _AutoParallelContext
