"""Cuts a global array into the shards of a slot."""

from __future__ import annotations

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.bus.stack import Stack
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.planner.program import Slot


def scatter(array: Array, slot: Slot, bus: Bus) -> Shards:
    """Copy each hosted rank's box out of a global array. Ranks with one box share one copy."""
    layout, tiling = slot.layout, slot.tiling
    if tiling and len(layout.ranks) == len(bus.hosted) == bus.devices:
        block = tiling.split(np.asarray(array)).astype(slot.dtype, "C")
        return Stack(block.reshape(tiling.stacked), layout.blocks)
    boxes, copies = layout.boxes(array.shape), dict[int, Array]()
    shards: list[Array | None] = [None] * bus.devices
    for rank, index in zip(layout.ranks, layout.blocks):
        if rank in bus.hosted:
            if index not in copies:
                copies[index] = frozen(np.array(array[boxes[index]], slot.dtype, order="C"))
            shards[rank] = copies[index]
    return shards
