"""What language models are made of: gates, RMS normalisation, rotary positions and triangles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel.dtypes import FLOAT64, INT32, DType, computable
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.activations import Sigmoid, logistic
from simparallel.operators.arithmetic import Rsqrt
from simparallel.operators.base import Draw, Operator, Sample, dimension, floats, only_first
from simparallel.operators.joining import Concat, Split
from simparallel.operators.logic import GreaterEqual, LessEqual, where
from simparallel.operators.order import Range
from simparallel.operators.pointwise import broadcasting, real, widest
from simparallel.operators.reduce import ReduceMean, sum_to
from simparallel.operators.shape import Cast, Fill, Reshape, one_int, same_shape


def _silu(x: Value) -> Value:
    return x * Sigmoid()(x)


def _exact_silu(x: Value) -> Value:
    """In float32 the sigmoid underflows first, and the other factors magnify the lost digits."""
    return _silu(Cast(FLOAT64)(x))


def _silu_slope(x: Value) -> Value:
    share: Value = Sigmoid()(x)
    return share * (x * (1 - share) + 1)


class SiLU(Operator):
    """x * sigmoid(x)."""

    roundings = 16

    def rule(self, x: Value) -> Rule:
        return same_shape(x)

    def dtypes(self, x: Value) -> DType:
        return floats(x)

    def reference(self, x: Array) -> Array:
        return x * logistic(x)

    def expand(self, x: Value) -> Value:
        return Cast(x.dtype)(_exact_silu(x))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return dout * _silu_slope(widest(x))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


class Swiglu(Operator):
    """SiLU of the first half along `dim`, times the second half."""

    dim: int = -1

    arguments = optional = ("dim",)
    roundings = 16
    ndims = range(1, 5)

    def __post_init__(self) -> None:
        self.normalise(dim=one_int(self.dim, "Swiglu's dim"))

    def rule(self, x: Value) -> Rule:
        dims, axis = letters(x.ndim), dimension(self.dim, x.ndim)
        if x.shape[axis] % 2:
            raise ValueError(f"its dimension {axis} must be even")
        out, sizes = dims.replace(dims[axis], "z"), {"z": x.shape[axis] // 2}
        return Rule(f"{dims}->{out}", whole=dims[axis] + "z", sizes=sizes)

    def dtypes(self, x: Value) -> DType:
        return floats(x)

    def reference(self, x: Array) -> Array:
        gate, value = np.split(x, 2, self.dim)
        return gate * logistic(gate) * value

    def expand(self, x: Value) -> Value:
        gate, value = Split(self.dim, 2)(x)
        return Cast(x.dtype)(_exact_silu(gate) * value)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        gate, value = Split(self.dim, 2)(widest(x))
        return Concat(self.dim)(dout * value * _silu_slope(gate), dout * _silu(gate))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        axis = draw.integer(-len(shape), len(shape) - 1)
        sizes = list(shape)
        sizes[axis] += sizes[axis] % 2
        return cls(axis), [tuple(sizes)]


class RmsNorm(Operator):
    """x over its root mean square along gamma's dimensions, times gamma; and 1 over that root."""

    epsilon: float = 1e-6

    roundings = 16
    ndims = range(1, 5)

    def __post_init__(self) -> None:
        self.normalise(epsilon=real(self.epsilon, "RmsNorm's epsilon"))

    def rule(self, x: Value, gamma: Value) -> Rule:
        if not 1 <= gamma.ndim <= x.ndim:
            raise ValueError("gamma must have the shape of its input's last dimensions")
        dims, first = letters(x.ndim), x.ndim - gamma.ndim
        statistic = dims[:first].ljust(x.ndim, "1")
        return Rule(f"{dims},{dims[first:]}->{dims},{statistic}", coupled=dims[first:])

    def dtypes(self, x: Value, gamma: Value) -> tuple[DType, DType]:
        floats(x, gamma)
        return x.dtype, computable(x.dtype)

    def reference(self, x: Array, gamma: Array) -> tuple[Array, Array]:
        squares = (x * x).mean(tuple(range(-gamma.ndim, 0)), keepdims=True)
        scale = 1 / np.sqrt(squares + self.epsilon)
        return x * scale * gamma, scale

    def expand(self, x: Value, gamma: Value) -> tuple[Value, Value]:
        wide = widest(x)
        scale = Rsqrt()(_mean_over(gamma, wide * wide) + self.epsilon)
        return Cast(x.dtype)(wide * scale * gamma), scale

    def gradient(self, x: Value, gamma: Value, y: Value, scale: Value, *upstream: Any) -> Any:
        dy, *others = upstream
        only_first(self, others)
        unit, scaled = widest(x) * scale, widest(dy) * gamma
        dx = (scaled - unit * _mean_over(gamma, scaled * unit)) * scale
        return dx, sum_to(dy * unit, gamma.shape)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.choice([1e-6, 0.1])), [shape, shape[-draw.integer(1, len(shape)) :]]


def _mean_over(gamma: Value, x: Value) -> Value:
    mean: Value = ReduceMean(True, tuple(range(x.ndim - gamma.ndim, x.ndim)))(x)
    return mean


class RotaryPositionEmbedding(Operator):
    """(x, cos, sin) to `x * cos + turned * sin`, where a pair (a, b) of x turns to (-b, a).

    The pairs are the last dimension's halves in `mode` 0, and its neighbours in mode 1.
    """

    mode: int = 0

    arguments = optional = ("mode",)
    roundings = 4
    ndims = range(1, 5)

    def __post_init__(self) -> None:
        if self.mode not in (0, 1):
            raise ValueError(f"RotaryPositionEmbedding's mode must be 0 or 1, not {self.mode!r}.")

    def rule(self, x: Value, cos: Value, sin: Value) -> Rule:
        if not x.ndim or x.shape[-1] % 2 or {cos.shape[-1:], sin.shape[-1:]} != {x.shape[-1:]}:
            raise ValueError("its inputs need one last dimension, which is even")
        if np.broadcast_shapes(x.shape, cos.shape, sin.shape) != x.shape:
            raise ValueError("cos and sin must broadcast to input 0")
        return Rule(broadcasting(x.shape, cos.shape, sin.shape), whole=letters(x.ndim)[-1])

    def dtypes(self, *inputs: Value) -> DType:
        floats(*inputs)
        return inputs[0].dtype

    def _pairs(self, shape: Shape) -> tuple[Shape, int]:
        """A shape in which the pairs lie along one axis, and that axis."""
        return ((*shape[:-1], shape[-1] // 2, 2) if self.mode else shape), -1

    def _turned(self, x: Array) -> Array:
        shape, axis = self._pairs(x.shape)
        first, second = np.split(x.reshape(shape), 2, axis)
        return np.concatenate([-second, first], axis).reshape(x.shape)

    def _turn(self, x: Value) -> Value:
        shape, axis = self._pairs(x.shape)
        first, second = Split(axis, 2)(Reshape(shape)(x))
        turned: Value = Reshape(x.shape)(Concat(axis)(-second, first))
        return turned

    def reference(self, x: Array, cos: Array, sin: Array) -> Array:
        return x * cos + self._turned(x) * sin

    def expand(self, x: Value, cos: Value, sin: Value) -> Value:
        return Cast(x.dtype)(widest(x) * cos + self._turn(widest(x)) * sin)

    def gradient(self, x: Value, cos: Value, sin: Value, out: Value, dout: Value) -> Any:
        dout = widest(dout)
        dx = dout * cos - self._turn(dout * sin)
        return dx, sum_to(dout * x, cos.shape), sum_to(dout * self._turn(x), sin.shape)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        x, cos, sin = inputs
        return np.abs(x * cos) + np.abs(self._turned(x) * sin)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        last = shape[-1] + shape[-1] % 2
        table = (*[draw.choice([size, 1]) for size in shape[:-1]], last)
        return cls(draw.integer(0, 1)), [(*shape[:-1], last), table, table]


def diagonals(rows: int, columns: int) -> Value:
    """The matrix that has each element's column less its row."""
    across: Value = Range(0, columns, 1, INT32)()
    return across - Reshape((rows, 1))(Range(0, rows, 1, INT32)())


class Tril(Operator):
    """Each matrix of the last two dimensions, with zeros above a diagonal."""

    diagonal: int = 0

    keeps: ClassVar[Any] = LessEqual
    exact = True
    ndims = range(2, 5)

    def __post_init__(self) -> None:
        self.normalise(diagonal=one_int(self.diagonal, f"{type(self).__name__}'s diagonal"))

    def rule(self, x: Value) -> Rule:
        if x.ndim < 2:
            raise ValueError("it needs at least 2 dimensions")
        return same_shape(x)

    def reference(self, x: Array) -> Array:
        return np.tril(x, self.diagonal)

    def expand(self, x: Value) -> Value:
        kept = self.keeps()(diagonals(*x.shape[-2:]), self.diagonal)
        return where(kept, x, Fill(x.dtype, (), 0)())

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        result: Value = self(dout)
        return result

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.choice([0, 1, -1])), [shape]


class Triu(Tril):
    """Each matrix of the last two dimensions, with zeros below a diagonal."""

    keeps = GreaterEqual

    def reference(self, x: Array) -> Array:
        return np.triu(x, self.diagonal)
