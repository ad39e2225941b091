"""Counting, and putting elements in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import BOOL, INT32, INT64, DType, checked, is_float
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.addressing import Address
from simparallel.operators.base import Draw, Operator, Sample, Site, dimension, fold
from simparallel.operators.gather import Collect
from simparallel.operators.shape import one_int, require_flags


class Range(Operator):
    """The numbers from `start` up to `limit`, `delta` apart. It lies as its user needs it.

    Like MindSpore with constant bounds, it rounds them to their dtype and then counts in float64.
    So float32 (0, 0.3, 0.1) gives 4 elements, and the last one equals `limit`.
    """

    start: float = 0
    limit: float = 1
    delta: float = 1
    type: Any = INT32

    follows = positional = True

    def rule(self) -> Rule:
        if not (self.delta and all(map(math.isfinite, (self.start, self.limit, self.delta)))):
            raise ValueError("start, limit and delta must be finite, and delta must not be 0")
        return Rule("*->a", sizes={"a": max(self.count, 0)})

    @property
    def count(self) -> int:
        if is_float(self.type):
            return math.ceil((self.limit - self.start) / self.delta)
        return int(-((self.start - self.limit) // self.delta))

    def dtypes(self) -> DType:
        return checked(self.type)

    def reference(self) -> Array:
        return self.start + np.arange(self.count) * self.delta

    def kernel(self, out: Array, at: Site) -> None:
        number = float if out.dtype.kind == "f" else int
        kernels.indexed.progression(number(self.start), number(self.delta), at.offset(0)[0], out)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return abs(self.start) + np.arange(self.count) * abs(self.delta)


class Indices(Operator):
    """A list of integers that is an attribute of another operator, as a tensor."""

    values: Shape

    public = False
    follows = exact = True

    def rule(self) -> Rule:
        return Rule("*->a", whole="a", sizes={"a": len(self.values)})

    def dtypes(self) -> DType:
        return INT64

    def reference(self) -> Array:
        return np.array(self.values)

    def kernel(self, out: Array) -> None:
        out[:] = self.values


class _Ranking(Operator):
    """The family that returns elements along `axis` in order, and their int32 indices.

    NaN counts as the largest number, and equal elements keep their order.
    """

    axis: ClassVar[Any]
    descending: ClassVar[Any]
    exact = True
    ndims = range(1, 5)

    def kept(self, size: int) -> int:
        """How many of `size` elements it returns."""
        return size

    def rule(self, x: Value) -> Rule:
        dims, axis = letters(x.ndim), dimension(self.axis, x.ndim)
        out, sizes = f"{dims[:axis]}z{dims[axis + 1 :]}", {"z": self.kept(x.shape[axis])}
        return Rule(f"{dims}->{out},{out}", whole=dims[axis] + "z", sizes=sizes)

    def dtypes(self, x: Value) -> tuple[DType, DType]:
        if x.dtype == BOOL:
            raise TypeError("it needs numbers; Cast the booleans")
        return x.dtype, INT32

    def reference(self, x: Array) -> tuple[Array, Array]:
        axis, size = self.axis, x.shape[self.axis]
        if self.descending:
            order = size - 1 - np.flip(np.flip(x, axis).argsort(axis, "stable"), axis)
        else:
            order = x.argsort(axis, "stable")
        order = order.take(range(self.kept(size)), axis)
        return np.take_along_axis(x, order, axis), order

    def kernel(self, x: Array, values: Array, indices: Array) -> None:
        axis = self.axis % x.ndim
        folded = [fold(array, axis, axis + 1) for array in (x, values, indices)]
        kernels.indexed.rank(*folded, bool(self.descending))

    def gradient(self, x: Value, values: Value, indices: Value, dout: Value, _: None) -> Value:
        return Collect(Address("elements", self.axis), x.shape)(dout, indices)


class TopK(_Ranking):
    """The k largest elements of the last dimension. They are always sorted."""

    sorted: bool = True
    k: int = 1

    arguments = ("k",)
    axis, descending = -1, True

    def __post_init__(self) -> None:
        require_flags(self, "sorted")
        self.normalise(k=one_int(self.k, "TopK's k"))

    def kept(self, size: int) -> int:
        if not 1 <= self.k <= size:
            raise ValueError(f"k must be from 1 to {size}, not {self.k}")
        return self.k

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(True, draw.integer(1, shape[-1])), [shape]


class Sort(_Ranking):
    """The elements along `axis` in ascending or descending order."""

    axis: int = -1  # type: ignore[misc]
    descending: bool = False  # type: ignore[misc]

    def __post_init__(self) -> None:
        require_flags(self, "descending")
        self.normalise(axis=one_int(self.axis, "Sort's axis"))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(-len(shape), len(shape) - 1), draw.choice([False, True])), [shape]
