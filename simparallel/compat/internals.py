"""The private helpers of `mindspore.parallel` that scripts and tests call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend import context
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh


def _reset_op_id() -> None:
    """Operators are numbered afresh in every trace, so there is no counter to reset."""


_get_device_num, _get_enable_parallel_optimizer, _get_gradients_mean, _get_parallel_mode = (
    functools.partial(context.get_auto_parallel_context, key)
    for key in ("device_num", "enable_parallel_optimizer", "gradients_mean", "parallel_mode")
)
_get_pipeline_stages = functools.partial(context.get_auto_parallel_context, "pipeline_stages")


def _layout(device_matrix: Sequence[int], tensor_map: Sequence[int], *_: Any) -> Layout:
    """A tensor map numbers the axes of the device matrix from the right, and -1 is no axis."""
    mesh = Mesh(
        {str(len(device_matrix) - 1 - axis): size for axis, size in enumerate(device_matrix)}
    )
    return mesh.layout(*[None if axis == -1 else str(axis) for axis in tensor_map])


def _infer_rank_list(
    train_map: Mapping[str, Any], predict_map: Mapping[str, Any] | None = None
) -> dict[str, tuple[list[int], bool]]:
    """The ranks whose saved slices `global_rank` needs, and whether that is just its own slice."""
    found, rank = {}, context.get_auto_parallel_context("global_rank")
    for name, entry in train_map.items():
        if predict_map and name not in predict_map:
            continue
        saved = _layout(*entry)
        holders = [saved.blocks.index(block) for block in sorted(set(saved.blocks))]
        wanted = _layout(*predict_map[name]) if predict_map else None
        if wanted and wanted.splits == saved.splits:
            found[name] = [holders[wanted.blocks[rank]]], True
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
