"""A tensor as the ranks hold it."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.bus import Shards
from simparallel.bus.collectives import REDUCTIONS
from simparallel.graph.dtypes import DType
from simparallel.host.buffers import Array, frozen
from simparallel.layout import Layout, Shape, part


class ShardedArray:
    """A tensor of global `shape` and `dtype`, held as one read-only array per rank of `layout`."""

    __slots__ = ("_shards", "dtype", "layout", "shape")

    def __init__(self, shape: Shape, dtype: DType, layout: Layout, shards: Shards) -> None:
        self.shape, self.dtype, self.layout, self._shards = shape, dtype, layout, shards

    def shard(self, rank: int) -> Array:
        """What one rank holds."""
        if rank not in self.layout.ranks:
            raise IndexError(f"Rank {rank} holds nothing of this array; {self.layout.ranks} do.")
        shard: Array = self._shards[rank]
        return shard

    def full(self) -> Array:
        """The whole tensor, as a new array, with any pending reduction carried out."""
        layout = self.layout
        whole, boxes = np.empty(self.shape, self.dtype), layout.boxes(self.shape)
        blocks = dict(zip(layout.ranks, layout.blocks))
        holders = {blocks[group[0]]: group for group in reversed(layout.groups(layout.partial))}
        for block, (first, *others) in holders.items():
            view = part(whole, boxes[block])
            view[...] = self._shards[first]
            for rank in others:
                REDUCTIONS[layout.reduction](view, self._shards[rank], view)
        return whole

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A ShardedArray cannot become one array without a copy.")
        return self.full() if dtype is None else self.full().astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"ShardedArray({self.dtype}{list(self.shape)}, {self.layout})"


def scatter(array: Array, dtype: DType, layout: Layout, devices: int, hosted: range) -> Shards:
    """Copy each hosted rank's box out of a global array. Ranks with one box share one copy."""
    boxes, copies = layout.boxes(array.shape), dict[int, Array]()
    shards: Shards = [None] * devices
    for rank, block in zip(layout.ranks, layout.blocks):
        if rank in hosted:
            if block not in copies:
                copies[block] = frozen(np.array(array[boxes[block]], dtype, order="C"))
            shards[rank] = copies[block]
    return shards
