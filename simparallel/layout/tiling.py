"""Equal blocks, between which and their tensor there is only a reshape and a transposition."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from operator import floordiv, mod
from typing import Any

from numpy.typing import NDArray

from simparallel.layout.layout import Shape


class Tiling:
    """A tensor of `shape` as blocks of shape `local`, `stacked` in the order of `Layout.boxes`."""

    __slots__ = ("_cut", "_grid", "_orders", "in_place", "local", "shape", "size", "stacked")

    def __init__(self, shape: Shape, splits: Shape) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.local: Shape = tuple(map(floordiv, shape, splits))
        count = math.prod(splits)
        self.stacked = (count,) + self.local
        # Blocks along dimension 0 follow one another in the tensor's memory as it is.
        self.in_place = count == 1 or count == splits[0]
        if not self.in_place:
            self._grid, self._orders = splits + self.local, _orders(len(shape))
            self._cut = sum(zip(splits, self.local), ())

    def split(self, whole: NDArray[Any]) -> NDArray[Any]:
        """The tensor with its elements, in row-major order, one block after another."""
        return whole if self.in_place else whole.reshape(self._cut).transpose(self._orders[0])

    def join(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """The tensor that `stacked` blocks make. It may be a view of them."""
        if not self.in_place:
            blocks = blocks.reshape(self._grid).transpose(self._orders[1]).copy()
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
