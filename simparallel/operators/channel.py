"""ReLU, and the operators that take one number per channel (dimension 1)."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, floats, fold, require_nchw
from simparallel.operators.pointwise import pointwise
from simparallel.operators.reduce import ReduceSum, Spread, plus
from simparallel.operators.shape import Reshape

ReluGrad: Any = pointwise(
    "ReluGrad",
    lambda dout, out: np.where(out > 0, dout, 0),
    lambda dout, out: dout if out > 0 else 0,
    lambda dout, out, result, again: (ReluGrad()(again, out), None),
    public=False,
    exact=True,
)
ReLU = pointwise(
    "ReLU",
    lambda x: np.maximum(x, 0),
    lambda x: 0 if x < 0 else x,
    lambda x, out, dout: ReluGrad()(dout, out),
    exact=True,
)
# `value` where x is positive, and `value * slope` elsewhere.
Leak = pointwise(
    "Leak",
    lambda value, x, slope: np.where(x > 0, value, value * slope),
    lambda value, x, slope: value if x > 0 else value * slope,
    public=False,
)


def per_channel(x: Value) -> str:
    """The letters of a tensor whose dimension 1, "b", is its channels."""
    if x.ndim < 2:
        raise ValueError("input 0 must have at least 2 dimensions")
    return letters(x.ndim)


def along_channels(vector: Any, ndim: int) -> Any:
    """An array of one number per channel, shaped to broadcast against `ndim` dimensions."""
    return vector.reshape(-1, *[1] * (ndim - 2))


def other_than_channels(ndim: int) -> Shape:
    return (0, *range(2, ndim))


class BiasAdd(Operator):
    """Adds one number per channel."""

    data_format: str = "NCHW"

    additive = True
    ndims = range(2, 5)

    def __post_init__(self) -> None:
        require_nchw(self.data_format)

    def rule(self, x: Value, bias: Value) -> Rule:
        dims = per_channel(x)
        return Rule(f"{dims},b->{dims}")

    def dtypes(self, x: Value, bias: Value) -> DType:
        return floats(x, bias, same=True)

    def reference(self, x: Array, bias: Array) -> Array:
        return x + along_channels(bias, x.ndim)

    def kernel(self, x: Array, bias: Array, out: Array) -> None:
        kernels.loops.apply(plus, x, along_channels(bias, x.ndim), out)

    def gradient(self, x: Value, bias: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        return dout, ReduceSum(axis=other_than_channels(x.ndim))(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, shape[1:2]]


class BiasAddGrad(Operator):
    """The gradient of a bias: a sum over every dimension but the channels."""

    data_format: str = "NCHW"

    public = False
    linear = True
    ndims = range(2, 5)

    def __post_init__(self) -> None:
        require_nchw(self.data_format)

    def rule(self, dout: Value) -> Rule:
        dims = per_channel(dout)
        return Rule(f"{dims}->b", sum=dims.replace("b", ""))

    def dtypes(self, dout: Value) -> DType:
        return floats(dout)

    def reference(self, dout: Array) -> Array:
        return dout.sum(other_than_channels(dout.ndim))

    def kernel(self, dout: Array, out: Array) -> None:
        ReduceSum(axis=other_than_channels(dout.ndim)).kernel(dout, out)

    def gradient(self, dout: Value, out: Value, again: Value) -> Value:
        return Spread(dout.shape, other_than_channels(dout.ndim), False)(again)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


def _leaky(x: float, slope: float) -> float:
    return x if x > 0 else x * slope


class PReLU(Operator):
    """ReLU with a learnt slope, shared or per channel. At 0 the gradient is the slope."""

    ndims = range(2, 5)

    def rule(self, x: Value, slope: Value) -> Rule:
        dims = per_channel(x)
        return Rule(f"{dims},{'1' if slope.shape == (1,) else 'b'}->{dims}")

    def dtypes(self, x: Value, slope: Value) -> DType:
        return floats(x, slope, same=True)

    def reference(self, x: Array, slope: Array) -> Array:
        return np.where(x > 0, x, x * along_channels(slope, x.ndim))

    def kernel(self, x: Array, slope: Array, out: Array) -> None:
        kernels.loops.apply(_leaky, fold(x, 1, 2), slope.reshape(-1, 1), fold(out, 1, 2))

    def gradient(self, x: Value, slope: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        dx = Leak()(dout, x, Reshape(slope.shape + (1,) * (x.ndim - 2))(slope))
        axes = () if slope.shape == (1,) else other_than_channels(x.ndim)
        return dx, Reshape(slope.shape)(ReduceSum(axis=axes)(dout * (x - ReLU()(x))))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, draw.choice([shape[1:2], (1,)])]
