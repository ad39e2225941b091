"""Primitives whose calls differ from their operators'."""

from __future__ import annotations

import dataclasses
from typing import Any

from simparallel.frontend.primitive import Primitive
from simparallel.operators import REGISTRY, loss
from simparallel.tracing.job import map_nested
from simparallel.tracing.tracer import Tracer

__all__ = ["OneHot", "StopGradient"]


class OneHot(Primitive):
    """Called with (indices, depth, on_value, off_value). Its strategy describes the output."""

    _operator = loss.OneHot

    def __init__(self, axis: int = -1) -> None:
        super().__init__(axis)

    def _trace(
        self, tracer: Tracer, indices: Any, depth: int, on_value: Any, off_value: Any
    ) -> Any:  # type: ignore[override]
        op = dataclasses.replace(self._op, depth=depth)  # type: ignore[call-arg]
        return self._apply(tracer, op, (indices, on_value, off_value))


class StopGradient(Primitive):
    """Its input, through which no gradient flows. That may be a tuple or a list of tensors."""

    _operator = REGISTRY["StopGradient"]

    def __init__(self) -> None:
        super().__init__()

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        return map_nested(lambda item: self._apply(tracer, self._op, (item,)), x)
