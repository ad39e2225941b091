"""Quick answers for shards that lie in a Stack. Where there is none, each rank's is looked at."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from simparallel.bus import Shards
from simparallel.bus.stack import Rows, Stack
from simparallel.host.buffers import Array
from simparallel.layout import Layout, ways
from simparallel.layout.layout import coordinates
from simparallel.layout.tiling import Tiling
from simparallel.planner.program import Slot

# Larger arrays are not worth copying to save a loop over ranks.
MOST_ELEMENTS = 1 << 16


def whole(slot: Slot, shards: Shards) -> Array | None:
    """The global array of a slot that has no pending reduction, if replicas are one object."""
    tiling = slot.tiling
    if tiling is None or (slot.size > MOST_ELEMENTS and not tiling.in_place):
        return None
    blocks = _blocks(slot, tiling, shards)
    return None if blocks is None else tiling.join(blocks)


def holds(slot: Slot, shards: Shards, array: Array) -> bool:
    """True only if every rank holds its box of `array`, bit for bit."""
    tiling = slot.tiling
    if tiling is None or slot.size > MOST_ELEMENTS:
        return False
    blocks = _blocks(slot, tiling, shards)
    if blocks is None or array.shape != slot.shape or array.dtype != slot.dtype:
        return False
    return blocks.tobytes() == tiling.split(array).tobytes()


def total(slot: Slot, shards: Shards, combine: np.ufunc) -> Array | None:
    """The global array, with its pending reduction carried out in the order of the groups."""
    tiling = slot.tiling
    if tiling is None or (terms := _blocks(slot, tiling, shards)) is None:
        return None
    blocks = combine(terms[0], terms[1])
    for index in range(2, len(terms)):
        combine(blocks, terms[index], out=blocks)
    return tiling.join(blocks)


def _blocks(slot: Slot, tiling: Tiling, shards: Shards) -> Array | None:
    """The distinct blocks in order. With a pending reduction, that for each term in turn."""
    layout = slot.layout
    if type(shards) is not Stack or (block := shards.block).dtype != slot.dtype:
        return None
    if shards.rows == layout.blocks and not layout.partial and block.shape == tiling.stacked:
        return block
    if block.size > MOST_ELEMENTS or len(shards.rows) != len(layout.ranks):
        return None
    order = _order(layout, shards.rows)
    return None if order is None or block.shape[1:] != tiling.local else block.take(order, 0)


@lru_cache(maxsize=1024)
def _order(layout: Layout, rows: Rows) -> Array | None:
    """The row of each block, or of each term and block. None if replicas lie in different rows."""
    places = list(zip(coordinates(len(rows), layout.partial), layout.blocks))
    found = dict(zip(places, rows))
    if tuple(map(found.get, places)) != rows:
        return None
    order = np.array(list(map(found.get, sorted(found))), np.intp)
    return order.reshape(ways(layout.partial), -1) if layout.partial else order
