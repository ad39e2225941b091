"""Steps a planned graph. State changes only when a whole step is committed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from simparallel.bus import Bus, Event, Shards
from simparallel.graph import Leaf, Value
from simparallel.host.types import Array
from simparallel.planner.lower import lower
from simparallel.planner.partition import Partition
from simparallel.planner.program import Slot
from simparallel.runtime.executor import Executor, Observer
from simparallel.runtime.hosted import GatheringObserver, HostedArray, require_same_program
from simparallel.runtime.scattering import scatter
from simparallel.sharded.array import ShardedArray


class Outcome(NamedTuple):
    """An uncommitted step: its results, in the graph's order, and the leaves that it ran on."""

    results: list[ShardedArray]
    trace: tuple[Event, ...]
    leaves: dict[Slot, Shards]


class Stepper:
    """Holds the shards of a graph's leaves between steps."""

    def __init__(
        self,
        partition: Partition,
        bus: Bus,
        *,
        float64: bool = False,
        observed: bool = False,
        spare: float = 0,
    ) -> None:
        """`spare` is the memory that the caller will need too, as a share of the simulation's."""
        self.partition, self.graph, self.bus = partition, partition.graph, bus
        self.program = lower(partition, float64=float64, observed=observed)
        share = (len(bus.hosted) / bus.devices + spare) * bus.neighbours
        self._executor = Executor(self.program, bus)
        self.small = self._executor.small
        with bus.together():
            self._executor.require_memory("This run", share)
            require_same_program(self.program, bus)
        self._held: dict[Slot, Shards] = {}

    def attempt(self, given: Mapping[Value, Array], observer: Observer | None = None) -> Outcome:
        """Run a step on `given` leaves; the others keep their values, or are loaded."""
        bus, leaves = self.bus, dict(self._held)
        with bus.together():
            for leaf in self.graph.leaves:
                slot = self.program.leaves[leaf.value]
                if leaf.value in given or slot not in leaves:
                    array = given[leaf.value] if leaf.value in given else self.partition.load(leaf)
                    leaves[slot] = self._scatter(leaf, array)
            if observer and bus.spread:
                shards = self._executor.run(leaves, GatheringObserver(observer, bus))
                shards = list(map(bus.everywhere, shards))
            else:
                shards = self._executor.run(leaves, observer)
        results = list(map(self._wrap, self.program.results, shards))
        return Outcome(results, tuple(bus.trace), leaves)

    def place(self) -> None:
        """Load the leaves. One that has only a shape waits for `attempt` or `assign`."""
        with self.bus.together():
            for leaf in self.graph.leaves:
                try:
                    array = self.partition.load(leaf)
                except ValueError:
                    continue
                self._held[self.program.leaves[leaf.value]] = self._scatter(leaf, array)

    def assign(self, arrays: Mapping[str, Array]) -> None:
        """Replace the committed values of these variables, or none of them."""
        leaves = [leaf for name, leaf in self.graph.state.items() if name in arrays]
        with self.bus.together():
            new = {self.program.leaves[x.value]: self._scatter(x, arrays[x.name]) for x in leaves}
        self._held = self._held | new

    def _scatter(self, leaf: Leaf, array: Array) -> Shards:
        slot, bus = self.program.leaves[leaf.value], self.bus
        if bus.spread:
            bus.require_same(leaf.name, array)
        return scatter(array, slot, bus)

    def commit(self, outcome: Outcome) -> None:
        held = dict(outcome.leaves)
        for result, array in zip(self.graph.results, outcome.results):
            if result.role == "state":
                held[self.program.leaves[self.graph.state[result.key].value]] = array._shards
        self._held = held

    def holds(self, leaf: Leaf) -> ShardedArray | None:
        """A leaf's committed value; None before the first step."""
        slot = self.program.leaves[leaf.value]
        return self._wrap(slot, self._held[slot]) if slot in self._held else None

    def _wrap(self, slot: Slot, shards: Shards) -> ShardedArray:
        if self.bus.spread:
            return HostedArray(slot.shape, slot.dtype, slot.layout, shards, self.bus)
        return ShardedArray(slot.shape, slot.dtype, slot.layout, shards)
