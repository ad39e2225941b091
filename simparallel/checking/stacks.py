"""Quick answers for shards that lie in a Stack. Where there is none, each rank's is looked at."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from simparallel.bus import Shards
from simparallel.bus.stack import Rows, Stack
from simparallel.dtypes import is_float, wide
from simparallel.host.types import Array
from simparallel.layout import Layout, part, ways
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
    if shards.block.size > MOST_ELEMENTS or (order := _order(slot.layout, shards.rows)) is None:
        return None
    return tiling.join(reduce(combine, shards.block.take(order, 0)))


def summed(slot: Slot, shards: Shards, of: Callable[..., Array]) -> Array | None:
    """The sum, in float64, of a function `of` each term. It goes by blocks, to spare memory."""
    tiling = slot.tiling
    if tiling is None or type(shards) is not Stack or not _fits(slot, tiling, shards):
        return None
    if not is_float(slot.dtype) or (order := _order(slot.layout, shards.rows)) is None:
        return None
    out = np.empty(slot.shape)
    for box, (first, *others) in zip(slot.layout.boxes(slot.shape), order.T):
        place = part(out, box)
        place[...] = of(wide(shards.block[first]))
        for row in others:
            place += of(wide(shards.block[row]))
    return out


def _blocks(slot: Slot, tiling: Tiling, shards: Shards) -> Array | None:
    """The distinct blocks of a slot that has no pending reduction, in order."""
    if type(shards) is not Stack:
        return None
    block = shards.block
    if shards.rows == slot.layout.blocks and block.shape == tiling.stacked:
        return block if block.dtype == slot.dtype else None
    if block.size > MOST_ELEMENTS or not _fits(slot, tiling, shards):
        return None
    order = _order(slot.layout, shards.rows)
    return None if order is None else block.take(order[0], 0)


def _fits(slot: Slot, tiling: Tiling, stack: Stack) -> bool:
    block = stack.block
    if len(stack.rows) != len(slot.layout.ranks):
        return False
    return bool(block.dtype == slot.dtype and block.shape[1:] == tiling.local)


@lru_cache(maxsize=1024)
def _order(layout: Layout, rows: Rows) -> Array | None:
    """The row of each term of each block. None if replicas lie in different rows."""
    places = list(zip(coordinates(len(rows), layout.partial), layout.blocks))
    found = dict(zip(places, rows))
    if tuple(map(found.get, places)) != rows:
        return None
    order = list(map(found.__getitem__, sorted(found)))
    return np.array(order, np.intp).reshape(ways(layout.partial), -1)
