"""MindSpore's primitives and functions: every public operator, and what `primitives/` exports."""

from __future__ import annotations

import dataclasses
from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend import primitives
from simparallel.frontend.grad import GradOperation
from simparallel.frontend.primitive import Primitive, primitive_for
from simparallel.operators import REGISTRY, loss
from simparallel.tracing.job import map_nested
from simparallel.tracing.tracer import Tracer

__all__ = ["GradOperation", "OneHot", "Primitive", "StopGradient"]

_OLDER_NAMES = {"GatherV2": "Gather", "Gelu": "GeLU", "Pack": "Stack", "TensorAdd": "Add"}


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


def __getattr__(name: str) -> Any:
    name = _OLDER_NAMES.get(name, name)
    if not name.startswith("__") and name in primitives.members():
        return primitives.members()[name]
    operator = REGISTRY.get(name)
    if operator is None or not operator.public:
        raise missing_name("ops", name)
    if operator.__module__.startswith("simparallel."):  # a user's own may be defined again
        globals()[name] = primitive_for(operator)
    return primitive_for(operator)


def __dir__() -> list[str]:
    public = [name for name, operator in REGISTRY.items() if operator.public]
    return sorted({*__all__, *primitives.members(), *public})
