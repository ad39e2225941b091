"""Quick answers for shards that lie in a Stack. Where there is none, each rank's is looked at."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from simparallel.bus import Shards
from simparallel.bus.stack import Rows, Stack, selection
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
    if tiling is None or type(shards) is not Stack or not _fits(slot, tiling, shards):
        return None
    if (terms := _order(slot.layout, shards.rows)) is None:
        return None
    blocks = combine(shards.block[terms[0]], shards.block[terms[1]])
    for term in terms[2:]:
        combine(blocks, shards.block[term], out=blocks)
    return tiling.join(blocks)


def _blocks(slot: Slot, tiling: Tiling, shards: Shards) -> Array | None:
    """The distinct blocks of a slot that has no pending reduction, in order."""
    if type(shards) is not Stack:
        return None
    block = shards.block
    if shards.rows == slot.layout.blocks and block.shape == tiling.stacked:
        return block if block.dtype == slot.dtype else None
    order = _order(slot.layout, shards.rows) if _fits(slot, tiling, shards) else None
    return None if order is None else block[order[0]]


def _fits(slot: Slot, tiling: Tiling, stack: Stack) -> bool:
    block = stack.block
    if block.size > MOST_ELEMENTS or len(stack.rows) != len(slot.layout.ranks):
        return False
    return bool(block.dtype == slot.dtype and block.shape[1:] == tiling.local)


@lru_cache(maxsize=1024)
def _order(layout: Layout, rows: Rows) -> list[slice | Array] | None:
    """For each term, an index that picks its blocks. None if replicas lie in different rows."""
    places = list(zip(coordinates(len(rows), layout.partial), layout.blocks))
    found = dict(zip(places, rows))
    if tuple(map(found.get, places)) != rows:
        return None
    order, count = tuple(map(found.__getitem__, sorted(found))), len(found) // ways(layout.partial)
    return selection([order[start : start + count] for start in range(0, len(order), count)])
