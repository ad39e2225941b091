"""The private helpers of `mindspore.parallel` that scripts and tests call."""

from __future__ import annotations

import functools
from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend import context


def _reset_op_id() -> None:
    """Operators are numbered afresh in every trace, so there is no counter to reset."""


_get_device_num, _get_enable_parallel_optimizer, _get_gradients_mean, _get_parallel_mode = (
    functools.partial(context.get_auto_parallel_context, key)
    for key in ("device_num", "enable_parallel_optimizer", "gradients_mean", "parallel_mode")
)
_get_pipeline_stages = functools.partial(context.get_auto_parallel_context, "pipeline_stages")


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
