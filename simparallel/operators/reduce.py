"""Reductions over dimensions, and the broadcasts that are their gradients."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import BOOL, FLOAT32, INT64, DType, is_float
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import (
    Draw,
    Operator,
    Sample,
    Site,
    dimension,
    floats,
    in_turn,
    int_tuple,
)
from simparallel.operators.shape import Cast, Reshape, require_flags, unchanged


def plus(a: Any, b: Any) -> Any:
    return a + b


def larger(a: Any, b: Any) -> Any:
    return a if (a >= b) | (a != a) else b


def smaller(a: Any, b: Any) -> Any:
    return a if (a <= b) | (a != a) else b


def truncated(a: Any, b: Any) -> Any:
    return -(abs(a) // abs(b)) if (a < 0) != (b < 0) else abs(a) // abs(b)


def _ones_at(axes: Shape, shape: Shape) -> Shape:
    sizes = list(shape)
    for axis in axes:
        sizes[axis] = 1
    return tuple(sizes)


class _Reduction(Operator):
    """The family of reductions. An empty `axis` means every dimension."""

    keep_dims: bool = False
    axis: Any = ()

    arguments = optional = ("axis",)
    # It asks MindSpore for rank-local results, which the rulebook reports as a hazard.
    attributes = ("cross_batch",)
    reduction: ClassVar[str] = "sum"

    def __post_init__(self) -> None:
        require_flags(self, "keep_dims")
        self.normalise(axis=int_tuple(self.axis, f"{type(self).__name__}'s axis"))

    def axes(self, ndim: int) -> Shape:
        if not self.axis or (ndim == 0 and self.axis in ((0,), (-1,))):
            return tuple(range(ndim))
        axes = sorted([dimension(axis, ndim) for axis in self.axis])
        if len(set(axes)) < len(axes):
            raise ValueError(f"axis {self.axis} names a dimension twice")
        return tuple(axes)

    def kept(self, shape: Shape) -> Shape:
        """The shape with 1 in place of each reduced dimension."""
        return _ones_at(self.axes(len(shape)), shape)

    def count(self, shape: Shape) -> int:
        return math.prod([shape[axis] for axis in self.axes(len(shape))])

    def rule(self, x: Value) -> Rule:
        dims, axes = letters(x.ndim), self.axes(x.ndim)
        gap = "1" if self.keep_dims else ""
        out = "".join([gap if dim in axes else letter for dim, letter in enumerate(dims)])
        kinds: dict[str, Any] = {self.reduction: "".join([dims[axis] for axis in axes])}
        return Rule(f"{dims}->{out}", **kinds)

    def dtypes(self, x: Value) -> DType:
        if x.dtype.kind == "b":
            raise TypeError("it needs numbers; Cast the booleans")
        return x.dtype

    def spread(self, reduced: Value, x: Value) -> Value:
        """A value of the result's shape, repeated along the reduced dimensions of x."""
        return Spread(x.shape, self.axes(x.ndim), self.keep_dims)(reduced)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        axes = tuple(dim for dim in range(len(shape)) if draw.choice([False, True]))
        return cls(draw.choice([False, True]), axes), [shape]


class ReduceSum(_Reduction):
    """Sum. Splitting a reduced dimension leaves each rank a partial sum."""

    linear = True

    def reference(self, x: Array) -> Array:
        return x.sum(self.axes(x.ndim), keepdims=self.keep_dims)

    def _in_turn(self, picks: Array, x: Array, out: Array) -> None:
        kernels.loops.reduce_in_turn(plus, picks, x, out, self.kept(x.shape[1:]), 0)

    @in_turn(_in_turn)
    def kernel(self, x: Array, out: Array) -> None:
        kernels.loops.reduce(plus, x, out, self.kept(x.shape), 0)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return self.spread(dout, x)


class ReduceMean(_Reduction):
    """Mean. Each rank divides its sum by the global count, so uneven shards weigh correctly.

    A mean of integers is rounded towards 0, once the ranks' sums are added.
    """

    linear = positional = True

    def rule(self, x: Value) -> Rule:
        rule = super().rule(x)
        return Rule(rule.text, coupled=rule.reduced) if x.dtype.kind in "iu" else rule

    def reference(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            return x.mean(self.axes(x.ndim), keepdims=self.keep_dims)
        total = x.sum(self.axes(x.ndim), INT64, keepdims=self.keep_dims)
        return np.sign(total) * (np.abs(total) // self.count(x.shape))

    def _in_turn(self, picks: Array, x: Array, out: Array, shape: Shape) -> None:
        kernels.loops.reduce_in_turn(plus, picks, x, out, self.kept(x.shape[1:]), 0)
        out *= 1 / self.count(shape)

    @in_turn(_in_turn)
    def kernel(self, x: Array, out: Array, at: Site) -> None:
        count, kept = self.count(at.shape(0)), self.kept(x.shape)
        if x.dtype.kind == "f":
            kernels.loops.reduce(plus, x, out, kept, 0, 1 / count)
        else:
            total = np.empty(out.shape, INT64)
            kernels.loops.reduce(plus, x.astype(INT64), total, kept, 0)
            kernels.loops.apply(truncated, total, np.array(count), out)

    def expand(self, x: Value) -> Value:
        total = ReduceSum(self.keep_dims, self.axis)(Cast(INT64)(x))
        return Cast(x.dtype)(Value.arithmetic["TruncateDiv"](total, self.count(x.shape)))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return self.spread(dout / self.count(x.shape), x)


class _Extreme(_Reduction):
    """The largest or the smallest element, as `reduction` says."""

    exact = True

    def reference(self, x: Array) -> Array:
        return getattr(np, self.reduction)(x, self.axes(x.ndim), keepdims=self.keep_dims)

    def kernel(self, x: Array, out: Array) -> None:
        ends: Any = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
        if x.dtype.kind in "iu":
            ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        scalar, start = (larger, ends[0]) if self.reduction == "max" else (smaller, ends[1])
        kernels.loops.reduce(scalar, x, out, self.kept(x.shape), start)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        winners = Value.arithmetic["Indicator"](x, self.spread(out, x))
        return winners * self.spread(dout / ReduceSum(self.keep_dims, self.axis)(winners), x)


class ReduceMax(_Extreme):
    """Maximum. Ties share the gradient equally, on whichever ranks they lie."""

    reduction = "max"


class ReduceMin(_Extreme):
    """Minimum. Ties share the gradient equally, on whichever ranks they lie."""

    reduction = "min"


class _Quantifier(_Extreme):
    ndims = range(1, 5)

    def dtypes(self, x: Value) -> DType:
        if x.dtype != BOOL:
            raise TypeError("it needs booleans")
        return BOOL

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        # Over many random booleans the answer would always be the same.
        axis = draw.integer(0, len(shape) - 1)
        short = (*shape[:axis], draw.choice([2, 3, 4]), *shape[axis + 1 :])
        return cls(draw.choice([False, True]), axis), [Spec(short, BOOL)]


class ReduceAny(_Quantifier):
    """Whether any element holds."""

    reduction = "max"


class ReduceAll(_Quantifier):
    """Whether every element holds."""

    reduction = "min"


class Spread(Operator):
    """Repeats its input along `axes` of `shape`, which it lacks or, with `keep_dims`, has as 1."""

    shape: Shape
    axes: Shape
    keep_dims: bool

    public = False
    exact = True

    def rule(self, x: Value) -> Rule:
        dims, gap = letters(len(self.shape)), "1" if self.keep_dims else ""
        source = "".join([gap if dim in self.axes else letter for dim, letter in enumerate(dims)])
        return Rule(f"{source}->{dims}", sizes=dict(zip(dims, self.shape)))

    def reference(self, x: Array) -> Array:
        x = x.reshape(_ones_at(self.axes, self.shape))
        if math.prod(self.shape) > 1 << 16:  # a view is slow to make, but needs no memory
            return np.broadcast_to(x, self.shape)
        out = np.empty(self.shape, x.dtype)
        out[...] = x
        return out

    def _in_turn(self, picks: Array, x: Array, out: Array) -> None:
        kept = _ones_at(self.axes, out.shape[1:])
        kernels.loops.apply_in_turn(unchanged, picks, x.reshape(len(x), *kept), out)

    @in_turn(_in_turn)
    def kernel(self, x: Array, out: Array) -> None:
        kernels.loops.apply(unchanged, x.reshape(_ones_at(self.axes, out.shape)), out)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return ReduceSum(self.keep_dims, self.axes)(dout) if self.axes else dout


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast from `shape`, by summing."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple([dim for dim, size in enumerate(padded) if size == 1])
    return Reshape(shape)(ReduceSum(len(shape) == x.ndim, axes)(x))


class VirtualLoss(Operator):
    """The mean of squares, of shape (1,). It accepts any layout; non-floats count as float32."""

    follows = True

    def __call__(self, *inputs: Any) -> Any:
        return super().__call__(*[x if is_float(x.dtype) else Cast(FLOAT32)(x) for x in inputs])

    def rule(self, x: Value) -> Rule:
        dims = letters(x.ndim)
        return Rule(f"{dims}->1", coupled=dims)

    def dtypes(self, x: Value) -> DType:
        return floats(x)

    def reference(self, x: Array) -> Array:
        return np.mean(x * x).reshape(1)

    def expand(self, x: Value) -> Value:
        return Reshape((1,))(ReduceMean()(x * x))

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return x * (Reshape(())(dout) * (2 / math.prod(x.shape)))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]
