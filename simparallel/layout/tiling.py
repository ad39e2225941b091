"""Equal blocks, between which and their tensor there is only a reshape and a transposition."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from operator import floordiv, mod
from typing import Any

from numpy.typing import NDArray

from simparallel.host.types import Shape


class Tiling:
    """A tensor of `shape` as blocks of shape `local`, `stacked` in the order of `Layout.boxes`."""

    __slots__ = ("in_place", "local", "shape", "size", "splits", "stacked")

    def __init__(self, shape: Shape, splits: Shape) -> None:
        self.shape, self.splits, self.size = shape, splits, math.prod(shape)
        self.local: Shape = tuple(map(floordiv, shape, splits))
        self.stacked = (math.prod(splits), *self.local)
        # Blocks along dimension 0 follow one another in the tensor's memory as it is.
        self.in_place = math.prod(splits[1:]) == 1

    def split(self, whole: NDArray[Any]) -> NDArray[Any]:
        """The tensor with its elements, in row-major order, one block after another."""
        if self.in_place:
            return whole
        cut = whole.reshape([size for pair in zip(self.splits, self.local) for size in pair])
        return cut.transpose(_orders(len(self.shape))[0])

    def join(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """The tensor that `stacked` blocks make. It may be a view of them."""
        if not self.in_place:
            grid = blocks.reshape(self.splits + self.local)
            blocks = grid.transpose(_orders(len(self.shape))[1]).copy()
        return blocks.reshape(self.shape)


@lru_cache(maxsize=4096)
def tiling(shape: Shape, splits: Shape) -> Tiling | None:
    """None if some dimension does not divide."""
    return None if any(map(mod, shape, splits)) else Tiling(shape, splits)


@cache
def _orders(ndim: int) -> tuple[Shape, Shape]:
    """The transposition from (block, offset, block, offset, ...) to all blocks first, and back."""
    apart = (*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2))
    return apart, tuple(map(apart.index, range(2 * ndim)))
