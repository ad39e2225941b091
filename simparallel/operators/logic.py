"""Comparisons, logical and bitwise operators, and choices between two tensors."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np

from simparallel.dtypes import BOOL, DType
from simparallel.graph import Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Domain, Draw, Operator, Sample
from simparallel.operators.pointwise import _Pointwise, _Tuned, broadcastable, pointwise, promoted
from simparallel.operators.reduce import larger, smaller

_TEST: dict[str, Any] = {"result": "bool", "exact": True}
_LOGICAL: dict[str, Any] = {"result": "logical", "exact": True}
_BITWISE: dict[str, Any] = {"result": "integer", "exact": True, "domain": (Domain(0, 128),) * 2}

Equal = pointwise("Equal", np.equal, lambda a, b: a == b, **_TEST)
NotEqual = pointwise("NotEqual", np.not_equal, lambda a, b: a != b, **_TEST)
Less = pointwise("Less", np.less, lambda a, b: a < b, **_TEST)
LessEqual = pointwise("LessEqual", np.less_equal, lambda a, b: a <= b, **_TEST)
Greater = pointwise("Greater", np.greater, lambda a, b: a > b, **_TEST)
GreaterEqual = pointwise("GreaterEqual", np.greater_equal, lambda a, b: a >= b, **_TEST)
IsFinite = pointwise("IsFinite", np.isfinite, lambda x: np.isfinite(x), **_TEST)
IsNan = pointwise("IsNan", np.isnan, lambda x: np.isnan(x), **_TEST)
IsInf = pointwise("IsInf", np.isinf, lambda x: np.isinf(x), **_TEST)

LogicalNot = pointwise("LogicalNot", np.logical_not, lambda x: not x, **_LOGICAL)
LogicalAnd = pointwise("LogicalAnd", np.logical_and, lambda a, b: a & b, **_LOGICAL)
LogicalOr = pointwise("LogicalOr", np.logical_or, lambda a, b: a | b, **_LOGICAL)
LogicalXor = pointwise("LogicalXor", np.logical_xor, lambda a, b: a ^ b, **_LOGICAL)
BitwiseAnd = pointwise("BitwiseAnd", np.bitwise_and, lambda a, b: a & b, **_BITWISE)
BitwiseOr = pointwise("BitwiseOr", np.bitwise_or, lambda a, b: a | b, **_BITWISE)
BitwiseXor = pointwise("BitwiseXor", np.bitwise_xor, lambda a, b: a ^ b, **_BITWISE)


class ApproximateEqual(_Tuned):
    """Whether |a - b| < tolerance."""

    tolerance: float = 1e-5

    arity = 2
    exact = True
    scalar = staticmethod(lambda a, b, tolerance: abs(np.float64(a) - b) < tolerance)

    def dtypes(self, *inputs: Value) -> DType:
        super().dtypes(*inputs)
        return BOOL

    def reference(self, a: Array, b: Array) -> Array:
        return np.abs(a - b) < self.tolerance


class Select(_Pointwise):
    """(condition, a, b) to a where the condition holds and b elsewhere."""

    arity = 3
    exact = True
    scalar = staticmethod(lambda condition, a, b: a if condition else b)
    formula = staticmethod(lambda condition, a, b, out, dout: (None, *routed(condition, dout)))

    def __call__(self, *inputs: Any) -> Any:
        return Operator.__call__(self, *promoted(inputs[:1]), *promoted(inputs[1:]))

    def dtypes(self, *inputs: Value) -> DType:
        if inputs[0].dtype != BOOL:
            raise TypeError("its condition must hold booleans")
        return inputs[1].dtype

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [Spec(shape, BOOL), broadcastable(draw, shape), broadcastable(draw, shape)]


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    result: Value = Select()(condition, a, b)
    return result


def routed(condition: Value, dout: Value) -> tuple[Value, Value]:
    """A gradient where the condition holds, and where it does not."""
    return where(condition, dout, 0), where(condition, 0, dout)


class Maximum(_Pointwise):
    """The larger of two. At a tie the first gets the gradient, as with MindSpore 1.7's graph kernel
    fusion; its plain kernels give it to the second. In MindSpore 2 each gets half."""

    shares_ties: bool = dataclasses.field(default=False, kw_only=True)

    arity = 2
    exact = True
    scalar, reference = staticmethod(larger), staticmethod(np.maximum)  # type: ignore[assignment]
    wins: ClassVar[Any] = GreaterEqual

    def formula(self, a: Value, b: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        first, second = routed(self.wins()(a, b), dout)
        if not self.shares_ties:
            return first, second
        half = where(Equal()(a, b), dout / 2, 0)
        return first - half, second + half


class Minimum(Maximum):
    """The smaller of two. A tie's gradient goes as in Maximum."""

    scalar, reference = staticmethod(smaller), staticmethod(np.minimum)  # type: ignore[assignment]
    wins = LessEqual
