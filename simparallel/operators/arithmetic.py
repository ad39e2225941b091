"""Arithmetic, and the few functions from which other operators are composed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.graph import Rule, Value
from simparallel.host.types import Array, Shape
from simparallel.kernels.scalars import exp
from simparallel.operators.base import POSITIVE, Draw, Operator, Sample
from simparallel.operators.pointwise import flat, pointwise, promoted
from simparallel.operators.shape import same_shape

# NumPy's vectorised functions and the C library's may each be this many roundings off.
LIBRARY = 8

Neg = pointwise(
    "Neg", np.negative, lambda x: -x, lambda x, out, dout: -dout, result="number", exact=True
)
Add = pointwise(
    "Add", np.add, lambda a, b: a + b, lambda a, b, out, dout: (dout, dout), additive=True
)
Sub = pointwise(
    "Sub",
    np.subtract,
    lambda a, b: a - b,
    lambda a, b, out, dout: (dout, -dout),
    result="number",
    additive=True,
)
Mul = pointwise(
    "Mul", np.multiply, lambda a, b: a * b, lambda a, b, out, dout: (dout * b, dout * a)
)
RealDiv = pointwise(
    "RealDiv",
    np.divide,
    lambda a, b: a / b,
    lambda a, b, out, dout: (dout / b, -(dout * out) / b),
    result="float",
    domain=(None, POSITIVE),
)
Exp = pointwise(
    "Exp",
    np.exp,
    lambda x: exp(x),
    lambda x, out, dout: dout * out,
    result="float",
    roundings=LIBRARY,
)
Log = pointwise(
    "Log",
    np.log,
    lambda x: np.log(x),
    lambda x, out, dout: dout / x,
    result="float",
    domain=(POSITIVE,),
    roundings=LIBRARY,
)
Sqrt = pointwise(
    "Sqrt",
    np.sqrt,
    lambda x: np.sqrt(x),
    lambda x, out, dout: dout / (out * 2),
    result="float",
    domain=(POSITIVE,),
)
Rsqrt = pointwise(
    "Rsqrt",
    lambda x: 1 / np.sqrt(x),
    lambda x: np.float32(1) / np.sqrt(x),
    lambda x, out, dout: dout * out / (x * -2),
    result="float",
    domain=(POSITIVE,),
    doc="1 / sqrt(x).",
)
Square = pointwise(
    "Square", np.square, lambda x: x * x, lambda x, out, dout: dout * x * 2, result="number"
)
Sign = pointwise("Sign", np.sign, lambda x: np.sign(x), flat, result="number", exact=True)
Abs = pointwise(
    "Abs",
    np.abs,
    lambda x: abs(x),
    lambda x, out, dout: dout * Sign()(x),
    result="number",
    exact=True,
)
Lerp = pointwise(
    "Lerp",
    lambda start, end, weight: start + weight * (end - start),
    lambda start, end, weight: start + weight * (end - start),
    lambda start, end, weight, out, dout: (
        dout * (1 - weight),
        dout * weight,
        dout * (end - start),
    ),
    magnitude=lambda start, end, weight: (
        np.abs(start) + np.abs(weight) * (np.abs(end) + np.abs(start))
    ),
    result="float",
    roundings=3,
    doc="start + weight * (end - start).",
)
SquaredDifference = pointwise(
    "SquaredDifference",
    lambda a, b: np.square(a - b),
    lambda a, b: (a - b) * (a - b),
    lambda a, b, out, dout: (dout * (a - b) * 2, dout * (b - a) * 2),
    result="number",
    roundings=3,
)
ZerosLike = pointwise("ZerosLike", np.zeros_like, lambda x: 0, flat, exact=True)
OnesLike = pointwise("OnesLike", np.ones_like, lambda x: 1, flat, exact=True)
# 1 where the inputs are equal and 0 elsewhere, in their own dtype.
Indicator = pointwise(
    "Indicator",
    np.equal,
    lambda a, b: a == b,
    flat,
    public=False,
    exact=True,
)


class AddN(Operator):
    """The sum of a list of tensors of one shape."""

    additive = True

    def __call__(self, *inputs: Any) -> Any:
        if not inputs:
            raise ValueError("AddN needs at least one tensor.")
        return super().__call__(*promoted(inputs))

    def rule(self, *terms: Value) -> Rule:
        return same_shape(terms[0], len(terms))

    def reference(self, *terms: Array) -> Array:
        return np.sum(terms, 0)

    def expand(self, *terms: Value) -> Value:
        return sum(terms[1:], terms[0])

    def gradient(self, *values: Value) -> list[Value]:
        return [values[-1]] * (len(values) - 2)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # The rule sums no factor, so the roundings are counted here.
        return np.abs(inputs).sum(0) * max(1, len(inputs) / 4)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape] * draw.integer(1, 4)


Value.arithmetic.update({op.__name__: op() for op in (Neg, Add, Sub, Mul, RealDiv, Indicator)})
