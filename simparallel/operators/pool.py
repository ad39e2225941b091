"""Max and average pooling, and their gradients. Padding never wins, and is never counted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import INT32, DType
from simparallel.graph import Rule, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators import sliding
from simparallel.operators.base import (
    Domain,
    Draw,
    Operator,
    Sample,
    Site,
    floats,
    integers,
    require_nchw,
)
from simparallel.operators.sliding import Slide


class _Pool(Operator):
    """The attributes and geometry that relate an input x and its pooled y."""

    kernel_size: Any = 1
    strides: Any = 1
    pad_mode: str = "valid"
    data_format: str = "NCHW"

    positional = True
    ndims = range(4, 5)

    def __post_init__(self) -> None:
        require_nchw(self.data_format)
        size = sliding.pair(self.kernel_size, "kernel_size")
        strides = sliding.pair(self.strides, "strides")
        if size[:2] + strides[:2] != (1, 1, 1, 1):
            raise ValueError("A pool's kernel_size and strides must be 1 on batch and channels.")
        pad_mode = sliding.pad_mode(self.pad_mode, ("valid", "same"))
        self.normalise(kernel_size=size, strides=strides, pad_mode=pad_mode)

    def slides(self, x: Shape) -> tuple[Slide, Slide]:
        if len(x) != 4:
            raise ValueError("its input must have 4 dimensions")
        rows, columns = (
            Slide.of(x[d], self.kernel_size[d], self.strides[d], 1, self.pad_mode) for d in (2, 3)
        )
        return rows, columns

    def relate(self, text: str, x: Shape) -> Rule:
        rows, columns = self.slides(x)
        sizes = dict(zip("ncHWhwkl", (*x, rows.count, columns.count, rows.taps, columns.taps)))
        if text.endswith("HW"):
            tied = {"h": rows.read_by("H"), "w": columns.read_by("W")}
        else:
            tied = {"H": rows.reads("h"), "W": columns.reads("w")}
        return Rule(text, sum="kl", whole="kl", tied=tied, sizes=sizes)

    def dtypes(self, x: Value, *_: Value) -> Any:
        return floats(x)

    def sweeps(self, at: Site, x: int, y: int) -> list[tuple[int, ...]]:
        """The kernels' `rows` and `columns`, where x and y are those operands' numbers."""
        starts = zip(self.slides(at.shape(x)), at.offset(x)[2:], at.offset(y)[2:])
        return [(s.taps, s.stride, j * s.stride - s.before, i, s.size) for s, i, j in starts]

    def counts(self, x: Shape) -> Array:
        """How many real elements each window holds, for the references."""
        slides = self.slides(x)
        ones = sliding.padded(np.ones(x[2:]), *slides)
        return np.sum([view for _, _, view in sliding.taps(ones, *slides)], 0)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        if not cls.public:
            return None
        size = tuple(draw.integer(1, min(3, length)) for length in shape[2:])
        strides = (draw.integer(1, 3), draw.integer(1, 3))
        return cls(size, strides, draw.choice(["valid", "same"])), [shape]


def _channel_starts(x: Shape, first: int, count: int) -> Array:
    """Where each of `count` channels begins in a flattened sample, to add to NCHW places."""
    return (np.arange(first, first + count, dtype=INT32) * (x[2] * x[3]))[:, None, None]


class _MaxPool(_Pool):
    """Each window's maximum, and where its first occurrence is: `row * width + column`."""

    exact = True

    def rule(self, x: Value) -> Rule:
        return self.relate("ncHW->nchw,nchw", x.shape)

    def dtypes(self, x: Value, *_: Value) -> tuple[DType, DType]:
        return floats(x), INT32

    def reference(self, x: Array) -> tuple[Array, Array]:
        rows, columns = self.slides(x.shape)
        places = sliding.padded(np.arange(x[0, 0].size).reshape(x.shape[2:]), rows, columns, -1)
        best = np.zeros((*x.shape[:2], rows.count, columns.count))
        argmax = np.full(best.shape, -1)
        views = sliding.taps(sliding.padded(x, rows, columns), rows, columns)
        for (_, _, view), (_, _, place) in zip(views, sliding.taps(places, rows, columns)):
            wins = (place >= 0) & (
                (argmax < 0) | (view > best) | (np.isnan(view) & ~np.isnan(best))
            )
            best, argmax = np.where(wins, view, best), np.where(wins, place, argmax)
        return best, argmax

    def kernel(self, x: Array, y: Array, argmax: Array, at: Site) -> None:
        kernels.pool.maximum(x, y, argmax, *self.sweeps(at, 0, 1))

    def gradient(self, x: Value, y: Value, argmax: Value, dy: Value, _: None) -> Value:
        return MaxPoolScatter(self.kernel_size, self.strides, self.pad_mode, shape=x.shape)(
            dy, argmax
        )


class MaxPoolWithArgmax(_MaxPool):
    """Each window's maximum, and the index of its first occurrence in the flattened sample."""

    def reference(self, x: Array) -> tuple[Array, Array]:
        best, argmax = super().reference(x)
        return best, argmax + _channel_starts(x.shape, 0, x.shape[1])

    def kernel(self, x: Array, y: Array, argmax: Array, at: Site) -> None:
        super().kernel(x, y, argmax, at)
        argmax += _channel_starts(at.shape(0), at.offset(0)[1], x.shape[1])

    def gradient(self, x: Value, y: Value, argmax: Value, dy: Value, _: None) -> Value:
        window = self.kernel_size, self.strides, self.pad_mode
        return MaxPoolScatter(*window, shape=x.shape, in_sample=True)(dy, argmax)


class MaxPool(_MaxPool):
    """Each window's maximum. A tie sends the gradient to the first element."""

    visible = 1


class MaxPoolScatter(_Pool):
    """The gradient of max pooling: adds each dy to the element of `shape` that won."""

    shape: Shape = ()
    # Whether an argmax counts from the start of its sample, and not of its channel.
    in_sample: bool = False

    public = False
    linear = True

    def rule(self, dy: Value, argmax: Value) -> Rule:
        return self.relate("nchw,nchw->ncHW", self.shape)

    def reference(self, dy: Array, argmax: Array) -> Array:
        planes, area = self.shape[0] * self.shape[1], self.shape[2] * self.shape[3]
        places = argmax.reshape(planes, -1) % area + area * np.arange(planes)[:, None]
        return np.bincount(places.ravel(), dy.ravel(), planes * area).reshape(self.shape)

    def kernel(self, dy: Array, argmax: Array, dx: Array, at: Site) -> None:
        if self.in_sample:
            argmax = argmax - _channel_starts(self.shape, at.offset(1)[1], argmax.shape[1])
        kernels.pool.maximum_gradient(dy, argmax, dx, *at.offset(2)[2:], self.shape[3])


class MaxPoolGradWithArgmax(_Pool):
    """MaxPoolScatter as MindSpore calls it, with x standing for its own shape."""

    public = False
    linear = True

    def rule(self, x: Value, *rest: Value) -> Rule:
        return self.relate("ncHW,nchw,nchw->ncHW", x.shape)

    def dtypes(self, x: Value, *rest: Value) -> DType:
        integers(rest[1], "argmax")
        return floats(x, rest[0], same=True)

    def reference(self, x: Array, dy: Array, argmax: Array) -> Array:
        return MaxPoolScatter(shape=x.shape).reference(dy, argmax)

    def kernel(self, x: Array, dy: Array, argmax: Array, dx: Array, at: Site) -> None:
        argmax = argmax - _channel_starts(at.shape(0), at.offset(2)[1], argmax.shape[1])
        # A place outside its window would reach its owner under some strategies only.
        places = np.divmod(argmax, at.shape(0)[3])
        for dim, slide, place in zip((2, 3), self.slides(at.shape(0)), places):
            start = (np.arange(dy.shape[dim]) + at.offset(1)[dim]) * slide.stride - slide.before
            start = start.reshape(-1, *[1] * (3 - dim))
            if (
                (place < start.clip(0)) | (place >= (start + slide.taps).clip(0, slide.size))
            ).any():
                raise ValueError("MaxPoolGradWithArgmax was given an argmax outside its window.")
        kernels.pool.maximum_gradient(dy, argmax, dx, *at.offset(3)[2:], at.shape(3)[3])

    def domains(self, x: Value, *rest: Value) -> Sequence[Domain | None]:
        """Each argmax lies in the last row of its window, which is one range of places."""
        rows, columns = self.slides(x.shape)
        top, left = (np.arange(s.count) * s.stride - s.before for s in (rows, columns))
        row = (np.minimum(top + rows.taps, rows.size) - 1)[:, None] * columns.size
        row = row + _channel_starts(x.shape, 0, x.shape[1])
        low: Any = row + np.maximum(left, 0)
        return None, None, Domain(low, row + np.minimum(left + columns.taps, columns.size))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        found: Any = MaxPool.sample(draw, shape)
        pool = found[0]
        pooled = (*shape[:2], *[slide.count for slide in pool.slides(shape)])
        op = cls(pool.kernel_size, pool.strides, pool.pad_mode)
        return op, [shape, pooled, Spec(pooled, INT32)]


class AvgPool(_Pool):
    """Each window's mean."""

    linear = True

    def rule(self, x: Value) -> Rule:
        return self.relate("ncHW->nchw", x.shape)

    def reference(self, x: Array) -> Array:
        slides = self.slides(x.shape)
        views = sliding.taps(sliding.padded(x, *slides), *slides)
        return sum(view for _, _, view in views) / self.counts(x.shape)

    def kernel(self, x: Array, y: Array, at: Site) -> None:
        kernels.pool.average(x, y, *self.sweeps(at, 0, 1))

    def gradient(self, x: Value, y: Value, dy: Value) -> Value:
        return AvgPoolGrad(self.kernel_size, self.strides, self.pad_mode, shape=x.shape)(dy)


class AvgPoolGrad(_Pool):
    """The gradient of average pooling over an input of `shape`."""

    shape: Shape = ()

    public = False
    linear = True

    def rule(self, dy: Value) -> Rule:
        return self.relate("nchw->ncHW", self.shape)

    def reference(self, dy: Array) -> Array:
        slides = self.slides(self.shape)
        dx, share = sliding.padded(np.zeros(self.shape), *slides), dy / self.counts(self.shape)
        for _, _, view in sliding.taps(dx, *slides):
            view += share
        return sliding.cropped(dx, *slides)

    def kernel(self, dy: Array, dx: Array, at: Site) -> None:
        kernels.pool.average_gradient(dy, dx, *self.sweeps(at, 1, 0))
