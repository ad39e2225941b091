"""Where the largest and smallest elements lie. The first of a tie wins, and a NaN beats all."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import INT32, INT64, DType, checked
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, Site, dimension, fold, int_tuple
from simparallel.operators.loss import OneHot
from simparallel.operators.reduce import ReduceMax, ReduceMin, Spread
from simparallel.operators.shape import Cast, Fill, Reshape, require_flags


class Locate(Operator):
    """(x, wanted) to the first global index along `axis` at which x holds the wanted value."""

    axis: int
    keep_dims: bool

    public = False
    exact = positional = True

    def rule(self, x: Value, wanted: Value) -> Rule:
        dims = letters(x.ndim)
        out = dims.replace(dims[self.axis], "1" if self.keep_dims else "")
        return Rule(f"{dims},{out}->{out}", min=dims[self.axis])

    def dtypes(self, x: Value, wanted: Value) -> DType:
        return INT32

    def reference(self, x: Array, wanted: Array) -> Array:
        wanted = wanted if self.keep_dims else np.expand_dims(wanted, self.axis)
        found = (x == wanted) | ((x != x) & (wanted != wanted))
        return found.argmax(self.axis, keepdims=self.keep_dims)

    def kernel(self, x: Array, wanted: Array, out: Array, at: Site) -> None:
        # A rank that lacks the value offers an index that loses to every real one.
        out.fill(at.shape(0)[self.axis])
        lines = fold(x, self.axis, self.axis + 1)
        kernels.scan.locate(lines, wanted.ravel(), out.ravel(), at.offset(0)[self.axis])


class _Arg(Operator):
    axis: int = -1

    exact = True
    ndims = range(1, 5)
    extreme: ClassVar[type[ReduceMax] | type[ReduceMin]] = ReduceMax

    def __post_init__(self) -> None:
        int_tuple((self.axis,), f"{type(self).__name__}'s axis")

    def relate(self, x: Value, keep_dims: bool, outputs: int) -> Rule:
        if x.dtype.kind == "b":
            raise TypeError("it needs numbers; Cast the booleans")
        dims = letters(x.ndim)
        letter = dims[dimension(self.axis, x.ndim)]
        out = dims.replace(letter, "1" if keep_dims else "")
        return Rule(f"{dims}->{','.join([out] * outputs)}", coupled=letter)

    def position(self, x: Array, keep_dims: bool) -> Array:
        return (x.argmax if self.extreme is ReduceMax else x.argmin)(self.axis, keepdims=keep_dims)

    def search(self, x: Value, keep_dims: bool) -> tuple[Value, Value]:
        value = self.extreme(keep_dims, self.axis)(x)
        return Locate(self.axis % x.ndim, keep_dims)(x, value), value


class Argmax(_Arg):
    """The index of the largest element along `axis`."""

    output_type: Any = INT32

    def __post_init__(self) -> None:
        super().__post_init__()
        self.normalise(output_type=checked(self.output_type))
        if self.output_type not in (INT32, INT64):
            raise TypeError(f"output_type must be int32 or int64, not {self.output_type}.")

    def rule(self, x: Value) -> Rule:
        return self.relate(x, False, 1)

    def dtypes(self, x: Value) -> DType:
        return checked(self.output_type)

    def reference(self, x: Array) -> Array:
        return self.position(x, False)

    def expand(self, x: Value) -> Value:
        return Cast(self.output_type)(self.search(x, False)[0])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(-1, len(shape) - 1)), [shape]


class Argmin(Argmax):
    """The index of the smallest element along `axis`."""

    extreme = ReduceMin


class ArgMaxWithValue(_Arg):
    """The index of the largest element along `axis`, and that element, which gets the gradient."""

    axis: int = 0
    keep_dims: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flags(self, "keep_dims")

    def rule(self, x: Value) -> Rule:
        return self.relate(x, self.keep_dims, 2)

    def dtypes(self, x: Value) -> tuple[DType, DType]:
        return INT32, x.dtype

    def reference(self, x: Array) -> tuple[Array, Array]:
        value = np.take_along_axis(x, self.position(x, True), self.axis)
        return self.position(x, self.keep_dims), value if self.keep_dims else value.squeeze(
            self.axis
        )

    def expand(self, x: Value) -> tuple[Value, Value]:
        return self.search(x, self.keep_dims)

    def gradient(self, x: Value, index: Value, value: Value, dindex: Any, dvalue: Value) -> Value:
        axis = self.axis % x.ndim
        index = Reshape(x.shape[:axis] + x.shape[axis + 1 :])(index)
        hot = OneHot(axis, x.shape[axis])(index, Fill(x.dtype, (), 1)(), Fill(x.dtype, (), 0)())
        return hot * Spread(x.shape, (axis,), self.keep_dims)(dvalue)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(-1, len(shape) - 1), draw.choice([False, True])), [shape]


class ArgMinWithValue(ArgMaxWithValue):
    """The index of the smallest element along `axis`, and that element, which gets the gradient."""

    extreme = ReduceMin
