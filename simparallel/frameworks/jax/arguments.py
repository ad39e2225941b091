"""Draws the arguments of one entry of the table, as source text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from simparallel.frameworks import values
from simparallel.host.types import Array, Shape
from simparallel.testing.cases.draws import Source

T = TypeVar("T")


class Arguments:
    """For a call on an array of this shape. `axis` is one of its axes, and `n` that one's size.

    A method that makes an operand adds it to `arrays`, and returns its name.
    """

    def __init__(self, draw: Source, shape: Shape, dtype: Any) -> None:
        self.draw, self.shape, self.dtype, self.ndim = draw, shape, dtype, len(shape)
        self.axis = draw.below(self.ndim)
        self.n = shape[self.axis]
        # What goes before an index into `axis`.
        self.lead = ":, " * self.axis
        self.arrays: list[Array] = []

    def pick(self, *options: T) -> T:
        return self.draw.choice(options)

    def between(self, low: int, high: int) -> int:
        return self.draw.integer(low, high)

    def size(self) -> int:
        return self.draw.choice(values.SIZES)

    def flag(self) -> bool:
        return self.draw.one_in(2)

    def each(self, low: int, high: int) -> Shape:
        """A number for each dimension."""
        return tuple(self.between(low, high) for _ in self.shape)

    def picks(self, count: int, *options: int) -> Shape:
        return tuple(self.pick(*options) for _ in range(count))

    def pairs(self, low: int, high: int) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.each(low, high), self.each(low, high)))

    def part(self) -> Shape:
        """A shape that fits into the array's."""
        return tuple(self.pick(size, self.between(1, size)) for size in self.shape)

    def along(self, *sizes: int) -> Shape:
        """The array's shape with these sizes in place of `n`."""
        return (*self.shape[: self.axis], *sizes, *self.shape[self.axis + 1 :])

    def axes(self) -> Shape:
        return tuple(dim for dim in range(self.ndim) if dim == self.axis or self.flag())

    def order(self) -> Shape:
        left = list(range(self.ndim))
        return tuple(left.pop(self.draw.below(len(left))) for _ in self.shape)

    def factors(self) -> Shape:
        """Another shape with as many elements."""
        left, found = int(np.prod(self.shape)), []
        for _ in range(self.between(0, 3)):
            found.append(self.pick(*[k for k in range(1, left + 1) if left % k == 0]))
            left //= found[-1]
        return (*found, left)

    def slices(self) -> str:
        found = []
        for size in self.shape:
            start, step = self.between(0, size - 1), self.pick(1, 1, 2, 3, -1, -2)
            stop = self.between(start + 1, size) if step > 0 else ""
            found.append(self.pick(f"{start}:{stop}:{step}", ":"))
        return ", ".join(found)

    def like(self, shape: Sequence[int] | None = None, dtype: Any = None) -> str:
        shape = self.shape if shape is None else tuple(shape)
        return self._operand(values.distinct(self.draw, shape, dtype or self.dtype))

    def mask(self) -> str:
        return self.like(dtype=bool)

    def index(self, shape: Shape, low: int, high: int, *, unique: bool = False) -> str:
        """Integers from `low` to `high - 1`."""
        return self._operand(values.indices(self.draw, shape, low, high, unique=unique))

    def some_indices(self, low: int, high: int) -> str:
        """A row or, less often, a table of them."""
        return self.index(self.pick((self.size(),), (self.size(),), (2, self.size())), low, high)

    def starts(self) -> str:
        """Of a window. They may be out of range, since lax clamps them."""
        return f"[{', '.join(self.index((), -1, size + 1) for size in self.shape)}]"

    def ascending(self) -> str:
        return self._operand(np.sort(values.distinct(self.draw, (self.size(),), self.dtype)))

    def _operand(self, array: Array) -> str:
        self.arrays.append(array)
        return f"$t{len(self.arrays)}"
