"""What changes when the ranks are spread over several processes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from simparallel.bus import Bus, Shards
from simparallel.dtypes import DType
from simparallel.host.types import Array, Shape
from simparallel.layout import Layout
from simparallel.planner.program import Compute, Mark, Program
from simparallel.runtime.executor import Held, Observer
from simparallel.sharded.array import ShardedArray


def require_same_program(program: Program, bus: Bus) -> None:
    """Processes that traced or planned differently would join their shards into a wrong result."""
    if bus.spread:
        steps = [x for x in program.instructions if isinstance(x, Compute)]
        text = repr([(x.node.op, [slot.layout for slot in x.writes]) for x in steps])
        text = re.sub(r" at 0x\w+", "", text)  # a custom operator's functions
        bus.require_same("the operators or their layouts", np.frombuffer(text.encode(), np.uint8))


class HostedArray(ShardedArray):
    """A ShardedArray of which this process holds some shards. All processes must call `full`."""

    __slots__ = ("_bus",)

    def __init__(
        self, shape: Shape, dtype: DType, layout: Layout, shards: Shards, bus: Bus
    ) -> None:
        super().__init__(shape, dtype, layout, shards)
        self._bus = bus

    def shard(self, rank: int) -> Array:
        if rank in self.layout.ranks and rank not in self._bus.hosted:
            raise IndexError(f"Another process hosts rank {rank}; this one has {self._bus.hosted}.")
        return super().shard(rank)

    def __reduce__(self) -> NoReturn:
        raise TypeError("Other processes hold shards of this array. Pickle its full() instead.")

    def full(self) -> Array:
        shards = self._bus.everywhere(self._shards)
        return ShardedArray(self.shape, self.dtype, self.layout, shards).full()


class GatheringObserver:
    """Shows an observer every rank's shards, so that all processes reach the same verdict."""

    def __init__(self, observer: Observer, bus: Bus) -> None:
        self.observer, self.bus = observer, bus

    def see(self, marks: Sequence[Mark], held: Held) -> None:
        for mark in marks:
            shards = {slot: self.bus.everywhere(held[slot]) for slot in mark.reads}
            self.observer.see([mark], shards)
