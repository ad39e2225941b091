"""MindSpore's primitives. Every public operator is here under its own name."""

from __future__ import annotations

import dataclasses
from typing import Any

from simparallel.errors import missing_name
from simparallel.frontend.grad import GradOperation
from simparallel.frontend.primitive import Primitive, primitive_for
from simparallel.frontend.tensor import Tensor
from simparallel.frontend.tracer import Tracer
from simparallel.operators import REGISTRY, loss

__all__ = ["DType", "GradOperation", "OneHot", "Primitive", "Shape"]

_OLDER_NAMES = {"TensorAdd": "Add"}


class OneHot(Primitive):
    """Called with (indices, depth, on_value, off_value). Its strategy describes the output."""

    _operator = loss.OneHot

    def _trace(
        self, tracer: Tracer, indices: Any, depth: int, on_value: Any, off_value: Any
    ) -> Any:  # type: ignore[override]
        op = dataclasses.replace(self._op, depth=depth)  # type: ignore[call-arg]
        return self._apply(tracer, op, (indices, on_value, off_value))


class _Query(Primitive):
    """Answers from a tensor's description, and adds nothing to the graph."""

    def __init__(self) -> None:
        """It has no attributes."""


class Shape(_Query):
    """A tensor's global shape."""

    def __call__(self, x: Tensor) -> tuple[int, ...]:  # type: ignore[override]
        return x.shape


class DType(_Query):
    """A tensor's dtype."""

    def __call__(self, x: Tensor) -> Any:  # type: ignore[override]
        return x.dtype


def __getattr__(name: str) -> Any:
    operator: Any = REGISTRY.get(_OLDER_NAMES.get(name, name))
    if operator is None or not operator.public:
        raise missing_name("ops", name)
    return primitive_for(operator)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name, operator in REGISTRY.items() if operator.public)})
