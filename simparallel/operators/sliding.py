"""The geometry of a window that slides along one dimension, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from simparallel.graph import Window
from simparallel.host.types import Array
from simparallel.operators.base import int_tuple


@dataclass(frozen=True)
class Slide:
    """`taps` positions, `dilation` apart, moved by `stride` over a padded length `size`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(
        size: int, taps: int, stride: int, dilation: int, mode: str, pads: tuple[int, ...] = (0, 0)
    ) -> Slide:
        slide = Slide(size, taps, stride, dilation, *pads)
        if mode == "same":
            total = max(0, (-(-size // stride) - 1) * stride + slide.length - size)
            return replace(slide, before=total // 2, after=total - total // 2)
        if slide.count < 1:
            raise ValueError(f"a window of {slide.length} does not fit in {size + sum(pads)}")
        return slide

    @property
    def length(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def count(self) -> int:
        """The number of outputs."""
        return (self.size + self.before + self.after - self.length) // self.stride + 1

    def reads(self, output: str) -> Window:
        """The inputs that a range of outputs reads."""
        return Window(output, self.stride, -self.before, self.length - 1 - self.before)

    def read_by(self, source: str) -> Window:
        """The outputs that read a range of inputs."""
        return Window(source, 1, self.before - self.length + self.stride, self.before, self.stride)


def pair(value: Any, what: str) -> tuple[int, ...]:
    """An int, or a tuple of 2 or 4 positive ints, as a tuple of 4 in NCHW order."""
    items = int_tuple(value, what)
    if len(items) not in (1, 2, 4) or min(items) < 1:
        raise ValueError(f"{what} must be 1, 2 or 4 positive ints, not {value!r}.")
    return items if len(items) == 4 else (1, 1, items[0], items[-1])


def pad_mode(value: Any, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise ValueError(f"pad_mode must be one of {allowed}, not {value!r}.")
    return value.lower()


# The rest serves the NumPy references.


def padded(x: Array, rows: Slide, columns: Slide, value: float = 0) -> Array:
    """A padded copy, or x itself if there is no padding."""
    height, width = (s.before + s.size + s.after for s in (rows, columns))
    if (height, width) == x.shape[-2:]:
        return x
    result = np.full((*x.shape[:-2], height, width), value, x.dtype)
    cropped(result, rows, columns)[...] = x
    return result


def cropped(x: Array, rows: Slide, columns: Slide) -> Array:
    return x[
        ..., rows.before : rows.before + rows.size, columns.before : columns.before + columns.size
    ]


def taps(x: Array, rows: Slide, columns: Slide) -> Iterator[tuple[int, int, Array]]:
    """For each position in the window, the view of a padded tensor that it meets."""
    for i in range(rows.taps):
        for j in range(columns.taps):
            view = x[..., i * rows.dilation :: rows.stride, j * columns.dilation :: columns.stride]
            yield i, j, view[..., : rows.count, : columns.count]
