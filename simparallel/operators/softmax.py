"""Softmax, its logarithm and L2 normalisation. A split axis expands them into reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.arithmetic import Exp, Log, Sqrt
from simparallel.operators.base import Draw, Operator, Sample, dimension, floats, fold, int_tuple
from simparallel.operators.logic import Greater, Maximum, where
from simparallel.operators.pointwise import real, widest
from simparallel.operators.reduce import ReduceMax, ReduceSum
from simparallel.operators.shape import Cast


class _AlongAxis(Operator):
    """Tensors of one shape. All that lies along `axis`, or axes, is worked on at once."""

    axis: Any = -1

    arity: ClassVar[int] = 1
    roundings = 16
    ndims = range(1, 5)

    def __post_init__(self) -> None:
        axes = int_tuple(self.axis, f"{type(self).__name__}'s axis")
        if not axes:
            raise ValueError(f"{type(self).__name__} needs at least one axis.")
        if len(axes) == 1:
            self.normalise(axis=axes[0])
        else:  # the kernels walk along one axis, so this one is always expanded
            self.normalise(axis=axes, kernel=None)

    def rule(self, *inputs: Value) -> Rule:
        dims = letters(inputs[0].ndim if inputs else 1)
        along = [dims[dimension(axis, len(dims))] for axis in int_tuple(self.axis, "axis")]
        if len(set(along)) < len(along):
            raise ValueError(f"axis {self.axis} names a dimension twice")
        return Rule(f"{','.join([dims] * self.arity)}->{dims}", coupled="".join(along))

    def dtypes(self, *inputs: Value) -> DType:
        return floats(*inputs)

    def lines(self, operands: Sequence[Array]) -> list[Array]:
        """Each operand as (outer, axis, inner)."""
        axis = self.axis % operands[0].ndim
        return [fold(operand, axis, axis + 1) for operand in operands]

    def total(self, x: Value) -> Value:
        result: Value = ReduceSum(True, self.axis)(x)
        return result

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        if not cls.public:
            return None
        several = len(shape) > 1 and draw.integer(0, 4) == 4
        return cls((0, -1) if several else draw.integer(-1, len(shape) - 1)), [shape]


class Softmax(_AlongAxis):
    """exp(x), divided by its sum along `axis`, which may be several."""

    def reference(self, x: Array) -> Array:
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)

    def kernel(self, *operands: Array) -> None:
        kernels.softmax.softmax(*self.lines(operands), False)

    def expand(self, x: Value) -> Value:
        wide = widest(x)
        powers = Exp()(wide - ReduceMax(True, self.axis)(wide))
        return Cast(x.dtype)(powers / self.total(powers))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return SoftmaxGrad(self.axis)(out, dout)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # exp turns the absolute error of a shifted input into a relative one.
        (x,), (out,) = inputs, outputs
        return out * (1 + np.minimum(x.max(self.axis, keepdims=True) - x, 1e3))


class LogSoftmax(_AlongAxis):
    """The logarithm of Softmax."""

    def reference(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def kernel(self, *operands: Array) -> None:
        kernels.softmax.softmax(*self.lines(operands), True)

    def expand(self, x: Value) -> Value:
        wide = widest(x)
        shifted = wide - ReduceMax(True, self.axis)(wide)
        return Cast(x.dtype)(shifted - Log()(self.total(Exp()(shifted))))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return LogSoftmaxGrad(self.axis)(out, dout)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return 1 - outputs[0]


class SoftmaxGrad(_AlongAxis):
    """(y, dy) to the gradient of Softmax's input."""

    public = False
    arity = 2
    roundings = 4

    def reference(self, y: Array, dy: Array) -> Array:
        return y * (dy - (y * dy).sum(self.axis, keepdims=True))

    def kernel(self, *operands: Array) -> None:
        kernels.softmax.gradient(*self.lines(operands), False)

    def expand(self, y: Value, dy: Value) -> Value:
        wide = widest(y)
        return Cast(y.dtype)(wide * (dy - self.total(wide * dy)))

    def gradient(self, y: Value, dy: Value, dx: Value, again: Value) -> tuple[Value, Value]:
        return again * (dy - self.total(y * dy)) - dy * self.total(again * y), self(y, again)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        y, dy = map(np.abs, inputs)
        return y * (dy + (y * dy).sum(self.axis, keepdims=True))


class LogSoftmaxGrad(_AlongAxis):
    """(y, dy) to the gradient of LogSoftmax's input."""

    public = False
    arity = 2

    def reference(self, y: Array, dy: Array) -> Array:
        return dy - np.exp(y) * dy.sum(self.axis, keepdims=True)

    def kernel(self, *operands: Array) -> None:
        kernels.softmax.gradient(*self.lines(operands), True)

    def expand(self, y: Value, dy: Value) -> Value:
        wide = widest(dy)
        return Cast(y.dtype)(wide - Exp()(widest(y)) * self.total(wide))

    def gradient(self, y: Value, dy: Value, dx: Value, again: Value) -> tuple[Value, Value]:
        weighed = again * Exp()(y)
        return -(weighed * self.total(dy)), again - self.total(weighed)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        y, dy = inputs[0], np.abs(inputs[1])
        return dy + np.exp(y) * dy.sum(self.axis, keepdims=True)


class L2Normalize(_AlongAxis):
    """x / sqrt(max(sum(x * x), epsilon)), with the sum along `axis`."""

    axis: Any = 0
    epsilon: float = 1e-4

    roundings = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        self.normalise(epsilon=real(self.epsilon, "L2Normalize's epsilon"))

    def reference(self, x: Array) -> Array:
        return x / np.sqrt(np.maximum((x * x).sum(self.axis, keepdims=True), self.epsilon))

    def expand(self, x: Value) -> Value:
        wide = widest(x)
        return Cast(x.dtype)(wide / Sqrt()(Maximum()(self.total(wide * wide), self.epsilon)))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        wide, dout = widest(x), widest(dout)
        squares = self.total(wide * wide)
        along = where(Greater()(squares, self.epsilon), self.total(out * dout), 0)
        return (dout - out * along) / Sqrt()(Maximum()(squares, self.epsilon))
