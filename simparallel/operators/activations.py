"""Activation functions. The common ones have a fused gradient; the others compose theirs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simparallel.dtypes import BOOL, DType
from simparallel.graph import Rule, Value
from simparallel.host.types import Array, Shape
from simparallel.kernels.scalars import exp, tanh
from simparallel.operators.arithmetic import LIBRARY, Abs, Exp
from simparallel.operators.base import Draw, Operator, Sample, floats
from simparallel.operators.channel import ReLU
from simparallel.operators.functions import function
from simparallel.operators.logic import Greater, Less, LogicalAnd, NotEqual, where
from simparallel.operators.pointwise import _Tuned, pointwise
from simparallel.operators.shape import same_shape

# GeLU is x * (1 + tanh(_LINEAR * x + _CUBIC * x**3)) / 2.
_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_FAST = 1.702
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def logistic(x: Array) -> Array:
    """The sigmoid for references, which keeps its relative accuracy in both tails."""
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _sigmoid(x: float) -> float:
    small = exp(-abs(x))
    return (small if x < 0 else 1.0) / (1 + small)


SigmoidGrad: Any = pointwise(
    "SigmoidGrad",
    lambda out, dout: dout * out * (1 - out),
    lambda out, dout: dout * out * (1 - out),
    lambda out, dout, result, again: (again * dout * (1 - out * 2), SigmoidGrad()(out, again)),
    magnitude=lambda out, dout: np.abs(dout * out) * (1 + np.abs(out)),
    public=False,
    roundings=3,
)
Sigmoid = function("Sigmoid", logistic, _sigmoid, lambda x, out, dout: SigmoidGrad()(out, dout))
TanhGrad: Any = pointwise(
    "TanhGrad",
    lambda out, dout: dout * (1 - out * out),
    lambda out, dout: dout * (1 - out * out),
    lambda out, dout, result, again: (again * dout * out * -2, TanhGrad()(out, again)),
    magnitude=lambda out, dout: np.abs(dout) * (1 + out * out),
    public=False,
    roundings=3,
)
Tanh = function("Tanh", np.tanh, lambda x: tanh(x), lambda x, out, dout: TanhGrad()(out, dout))


def _gelu_slope(x: Array, dout: Array) -> Array:
    inner = x * (_LINEAR + _CUBIC * x * x)
    tail = x / np.cosh(inner) ** 2
    return dout * (1 + np.tanh(inner) + tail * _LINEAR + tail * x * x * (3 * _CUBIC)) / 2


def _gelu_scalar(x: Any) -> Any:
    real = type(x)  # so that float32 stays float32, which is three times as fast
    return x / (real(1) + exp(x * (real(-2 * _LINEAR) + real(-2 * _CUBIC) * x * x)))


def _gelu_slope_scalar(x: Any, dout: Any) -> Any:
    real = type(x)
    small = exp(-abs(x * (real(2 * _LINEAR) + real(2 * _CUBIC) * x * x)))
    share = real(1) / (real(1) + small)
    # Multiplied in this order, a `small` of 0 meets no cube that has overflowed.
    tail = small * share * share * x
    bend = tail * real(2 * _LINEAR) + tail * x * x * real(6 * _CUBIC)
    return dout * ((small * share if x < 0 else share) + bend)


def _gelu_curvature(x: Value, dout: Value, result: Value, again: Value) -> tuple[Value, Value]:
    level, rate = Tanh()(x * (x * x * _CUBIC + _LINEAR)), x * x * (3 * _CUBIC) + _LINEAR
    bend = rate + x * (x * (3 * _CUBIC) - level * rate * rate)
    return TanhGrad()(level, again * dout * bend), GeLUGrad()(x, again)


GeLUGrad = function(
    "GeLUGrad",
    _gelu_slope,
    _gelu_slope_scalar,
    _gelu_curvature,
    magnitude=lambda x, dout: 2 * np.abs(dout),
    public=False,
)
GeLU = function(
    "GeLU",
    lambda x: x * ((1 + np.tanh(x * (_LINEAR + _CUBIC * x * x))) / 2),
    _gelu_scalar,
    lambda x, out, dout: GeLUGrad()(x, dout),
    magnitude=np.abs,
    doc="The tanh approximation of GELU, as in MindSpore's kernels.",
)


def _fast_gelu_gradient(x: Value, out: Value, dout: Value) -> Value:
    gate = Sigmoid()(x * _FAST)
    return dout * (gate + SigmoidGrad()(gate, x * _FAST))


FastGeLU = function(
    "FastGeLU",
    lambda x: x * logistic(_FAST * x),
    lambda x: x / (1 + exp(-_FAST * x)),
    _fast_gelu_gradient,
    magnitude=np.abs,
    doc="x * sigmoid(1.702 * x).",
)
Softplus = function(
    "Softplus",
    lambda x: np.logaddexp(x, 0),
    lambda x: np.log1p(np.exp(-abs(x))) + (x if x > 0 else 0.0),
    lambda x, out, dout: dout * Sigmoid()(x),
    doc="log(1 + exp(x)).",
)
Softsign = function(
    "Softsign",
    lambda x: x / (1 + np.abs(x)),
    lambda x: x / (1 + abs(x)),
    lambda x, out, dout: dout / ((Abs()(x) + 1) * (Abs()(x) + 1)),
    doc="x / (1 + |x|).",
)


def _mish_gradient(x: Value, out: Value, dout: Value) -> Value:
    gate = Tanh()(Softplus()(x))
    return dout * (gate + TanhGrad()(gate, x * Sigmoid()(x)))


Mish = function(
    "Mish",
    lambda x: x * np.tanh(np.logaddexp(x, 0)),
    lambda x: x * np.tanh(np.log1p(np.exp(x))),
    _mish_gradient,
    magnitude=np.abs,
    doc="x * tanh(softplus(x)).",
)
SeLU = function(
    "SeLU",
    lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)),
    lambda x: _SELU_SCALE * (x if x > 0 else _SELU_ALPHA * np.expm1(x)),
    lambda x, out, dout: (
        dout * where(Greater()(x, 0), _SELU_SCALE, out + _SELU_SCALE * _SELU_ALPHA)
    ),
)


def _between(x: Value, low: float, high: float) -> Value:
    inside: Value = LogicalAnd()(Greater()(x, low), Less()(x, high))
    return inside


ReLU6 = pointwise(
    "ReLU6",
    lambda x: np.clip(x, 0, 6),
    lambda x: 0 if x < 0 else 6 if x > 6 else x,
    lambda x, out, dout: where(_between(x, 0, 6), dout, 0),
    result="float",
    exact=True,
)
HSigmoid = pointwise(
    "HSigmoid",
    lambda x: np.clip(x + 3, 0, 6) / 6,
    lambda x: 0 if x < -3 else 1 if x > 3 else (x + 3) / 6,
    lambda x, out, dout: where(_between(x, -3, 3), dout / 6, 0),
    result="float",
    doc="(x + 3) / 6, clipped to [0, 1].",
)
HSwish = pointwise(
    "HSwish",
    lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    lambda x: x * (0 if x < -3 else 1 if x > 3 else (x + 3) / 6),
    lambda x, out, dout: dout * (HSigmoid()(x) + where(_between(x, -3, 3), x / 6, 0)),
    result="float",
    roundings=3,
    doc="x * HSigmoid(x).",
)


class Elu(_Tuned):
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0

    roundings = LIBRARY
    scalar = staticmethod(lambda x, alpha: x if x > 0 else alpha * np.expm1(x))

    def reference(self, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * np.expm1(x))

    def formula(self, x: Value, out: Value, dout: Value) -> Value:
        return where(Greater()(x, 0), dout, dout * Exp()(x) * self.alpha)


class _Shrink(_Tuned):
    lambd: float = 0.5

    def formula(self, x: Value, out: Value, dout: Value) -> Value:
        return where(NotEqual()(out, 0), dout, 0)


class HShrink(_Shrink):
    """0 where |x| <= lambd, and x elsewhere."""

    exact = True
    scalar = staticmethod(lambda x, lambd: 0 if abs(x) <= lambd else x)

    def reference(self, x: Array) -> Array:
        return np.where(np.abs(x) <= self.lambd, 0, x)


class SoftShrink(_Shrink):
    """x moved towards 0 by lambd, and no further than 0."""

    scalar = staticmethod(lambda x, lambd: 0 if abs(x) <= lambd else x - math.copysign(lambd, x))

    def reference(self, x: Array) -> Array:
        return x - np.clip(x, -self.lambd, self.lambd)


class ReLUV2(Operator):
    """ReLU of a 4-D tensor, and where it is positive: booleans, which MindSpore packs into bits."""

    exact = True
    ndims = range(4, 5)

    def rule(self, x: Value) -> Rule:
        if x.ndim != 4:
            raise ValueError("input 0 must have 4 dimensions")
        return same_shape(x, outputs=2)

    def dtypes(self, x: Value) -> tuple[DType, DType]:
        return floats(x), BOOL

    def reference(self, x: Array) -> tuple[Array, Array]:
        return np.maximum(x, 0), x > 0

    def expand(self, x: Value) -> tuple[Value, Value]:
        return ReLU()(x), Greater()(x, 0)

    def gradient(self, x: Value, out: Value, mask: Value, dout: Value, dmask: Any) -> Value:
        return where(mask, dout, 0)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]
