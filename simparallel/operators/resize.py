"""Resizing of NCHW images. Source positions are exact fractions, so every rank finds the same."""

from __future__ import annotations

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, Window
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, Site, floats, int_tuple
from simparallel.operators.shape import require_flags


class Stretch(NamedTuple):
    """Output i of `count` lies at `(i * scale + shift) / divisor` among `size` inputs.

    It reads the input at or before that position and, with 2 `taps`, the next one.
    """

    size: int
    count: int  # type: ignore[assignment]
    scale: int
    shift: int
    divisor: int
    taps: int

    def reads(self, output: str) -> Window:
        last = self.shift + (self.taps - 1) * self.divisor
        return Window(output, self.scale, self.shift, last, self.divisor)

    def read_by(self, source: str) -> Window:
        if self.scale == 0:
            return Window(source, 0, 0, self.count - 1)
        first = self.scale - 1 - self.shift - (self.taps - 1) * self.divisor
        return Window(source, self.divisor, first, self.divisor - 1 - self.shift, self.scale)

    def weighted(self) -> list[tuple[Array, Array]]:
        """For the references: each tap's indices and weights."""
        index, part = np.divmod(np.arange(self.count) * self.scale + self.shift, self.divisor)
        if self.taps == 1:
            return [(index, np.ones(self.count))]
        pairs = (index, self.divisor - part), (index + 1, part)
        return [(np.clip(at, 0, self.size - 1), share / self.divisor) for at, share in pairs]


class _Stretching(Operator):
    rows: Stretch
    columns: Stretch

    public = False
    linear = positional = True
    roundings = 8

    def shrinking_first(self) -> list[tuple[int, Stretch]]:
        """Each axis with its stretch. In the other order, the tensor between could dwarf both."""
        return sorted([(-2, self.rows), (-1, self.columns)], key=lambda x: x[1].count / x[1].size)


class Resize(_Stretching):
    """Resizes height and width by two stretches. A split one exchanges halos."""

    def rule(self, x: Value) -> Rule:
        tied = {"H": self.rows.reads("h"), "W": self.columns.reads("w")}
        return Rule("ncHW->nchw", tied=tied, sizes={"h": self.rows.count, "w": self.columns.count})

    def reference(self, x: Array) -> Array:
        for axis, stretch in self.shrinking_first():
            taps = [x.swapaxes(axis, -1)[..., at] * share for at, share in stretch.weighted()]
            x = sum(taps[1:], taps[0]).swapaxes(axis, -1)
        return x

    def kernel(self, x: Array, y: Array, at: Site) -> None:
        kernels.resize.forward(x, y, self.rows, self.columns, at.offset(0), at.offset(1))

    def gradient(self, x: Value, y: Value, dy: Value) -> Value:
        return ResizeGrad(self.rows, self.columns)(dy)


class ResizeGrad(_Stretching):
    """The transpose of Resize. A rank fetches the halo of dy that reads its tile."""

    def rule(self, dy: Value) -> Rule:
        both = self.rows, self.columns
        tied = {"h": self.rows.read_by("H"), "w": self.columns.read_by("W")}
        # "t" is no dimension: it counts the outputs that can read one input.
        readers = math.prod(
            [
                min(s.count, 2 * s.divisor // (s.scale or 1) + 1) if s.scale else s.count
                for s in both
            ]
        )
        sizes = {"H": self.rows.size, "W": self.columns.size, "t": readers}
        return Rule("nchw->ncHW", sum="t", tied=tied, sizes=sizes)

    def reference(self, dy: Array) -> Array:
        for axis, stretch in reversed(self.shrinking_first()):
            lines = dy.swapaxes(axis, -1)
            total = np.zeros((*lines.shape[:-1], stretch.size))
            for at, share in stretch.weighted():
                # The indices ascend, so the terms of one input are neighbours.
                places, starts = np.unique(at, return_index=True)
                total[..., places] += np.add.reduceat(lines * share, starts, -1)
            dy = total.swapaxes(axis, -1)
        return dy

    def kernel(self, dy: Array, dx: Array, at: Site) -> None:
        kernels.resize.backward(dx, dy, self.rows, self.columns, at.offset(1), at.offset(0))

    def gradient(self, dy: Value, dx: Value, again: Value) -> Value:
        return Resize(self.rows, self.columns)(again)


class _Resizing(Operator):
    size: Any
    align_corners: bool = False

    linear = True
    roundings = Resize.roundings
    ndims = range(4, 5)
    stretch: ClassVar[Any]

    def __post_init__(self) -> None:
        size = int_tuple(self.size, f"{type(self).__name__}'s size")
        if len(size) != 2 or min(size) < 1:
            raise ValueError(f"size must be 2 positive ints, not {self.size!r}.")
        require_flags(self, "align_corners")
        self.normalise(size=size)

    def resize(self, x: Value | Array) -> Resize:
        if x.ndim != 4:
            raise ValueError("input 0 must have 4 dimensions")
        return Resize(*map(self.stretch, x.shape[2:], self.size))

    def ratio(self, size: int, count: int) -> tuple[int, int]:
        if not self.align_corners:
            return size, count
        return (size - 1, count - 1) if count > 1 else (0, 1)

    def rule(self, x: Value) -> Rule:
        return self.resize(x).rule(x)

    def dtypes(self, x: Value) -> DType:
        return floats(x)

    def reference(self, x: Array) -> Array:
        return self.resize(x).reference(x)

    def expand(self, x: Value) -> Value:
        return self.resize(x)(x)

    def gradient(self, x: Value, y: Value, dy: Value) -> Value:
        return self.resize(x).gradient(x, y, dy)


class ResizeBilinear(_Resizing):
    """Bilinear interpolation to `size`. By default output 0 lies on input 0, as in TensorFlow 1."""

    half_pixel_centers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flags(self, "half_pixel_centers")
        if self.half_pixel_centers and self.align_corners:
            raise ValueError("half_pixel_centers and align_corners cannot both be True.")

    def stretch(self, size: int, count: int) -> Stretch:
        if self.half_pixel_centers:
            return Stretch(size, count, 2 * size, size - count, 2 * count, 2)
        scale, divisor = self.ratio(size, count)
        return Stretch(size, count, scale, 0, divisor, 2)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        flags = draw.choice([(False, False), (True, False), (False, True)])
        return cls((draw.size(), draw.size()), *flags), [shape]


class ResizeNearestNeighbor(_Resizing):
    """Copies to `size` the input at or before each position; with `align_corners`, the nearest."""

    exact = True

    def stretch(self, size: int, count: int) -> Stretch:
        scale, divisor = self.ratio(size, count)
        return Stretch(size, count, 2 * scale, divisor if self.align_corners else 0, 2 * divisor, 1)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls((draw.size(), draw.size()), draw.choice([False, True])), [shape]
