"""Steps a planned graph. State changes only when a whole step is committed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from simparallel.bus import Bus, Collective, Event, Shards
from simparallel.graph import Leaf, Value
from simparallel.host.types import Array
from simparallel.layout import redistribute
from simparallel.planner.lower import lower
from simparallel.planner.partition import Partition
from simparallel.planner.program import Slot
from simparallel.runtime.executor import Executor, Observer
from simparallel.runtime.hosted import GatheringObserver, HostedArray, require_same_program
from simparallel.runtime.scattering import scatter
from simparallel.sharded.array import ShardedArray


class Placed(NamedTuple):
    """A tensor's shards, with the slot that says how they lie."""

    slot: Slot
    shards: Shards


class Outcome(NamedTuple):
    """An uncommitted step: its results in the graph's order, and the leaves that it ran on."""

    slots: list[Slot]
    shards: list[Shards]
    trace: tuple[Event, ...]
    leaves: dict[Slot, Shards]
    bus: Bus

    def result(self, index: int) -> ShardedArray:
        return as_array(self.slots[index], self.shards[index], self.bus)


def as_array(slot: Slot, shards: Shards, bus: Bus) -> ShardedArray:
    if bus.spread:
        return HostedArray(slot.shape, slot.dtype, slot.layout, shards, bus)
    return ShardedArray(slot.shape, slot.dtype, slot.layout, shards)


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
        """`float64` widens every float. An `observed` program has marks for an Observer.

        `spare` is the memory that the caller will need too, as a share of the simulation's.
        """
        self.partition, self.graph, self.bus = partition, partition.graph, bus
        self.program = lower(partition, float64=float64, observed=observed)
        share = (len(bus.hosted) / bus.devices + spare) * bus.neighbours
        self._executor = Executor(self.program, bus)
        self.small = self._executor.small
        with bus.together():
            self._executor.require_memory("This run", share)
            require_same_program(self.program, bus)
        self._held: dict[Slot, Shards] = {}

    def attempt(
        self, given: Mapping[Value, Array | Placed], observer: Observer | None = None
    ) -> Outcome:
        """Run a step on `given` leaves; the others keep their values, or are loaded."""
        bus, leaves = self.bus, dict(self._held)
        with bus.together():
            bus.begin_step()
            for leaf in self.graph.leaves:
                slot, source = self.program.leaves[leaf.value], given.get(leaf.value)
                if isinstance(source, Placed):
                    leaves[slot] = self._moved(leaf, source)
                elif source is not None:
                    leaves[slot] = self._scatter(leaf, source)
                elif slot not in leaves:
                    leaves[slot] = self._scatter(leaf, self.partition.load(leaf))
            if observer and bus.spread:
                shards = self._executor.run(leaves, GatheringObserver(observer, bus))
                shards = [bus.everywhere(result) for result in shards]
            else:
                shards = self._executor.run(leaves, observer)
        return Outcome(self.program.results, shards, tuple(bus.trace), leaves, bus)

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

    def _moved(self, leaf: Leaf, source: Placed) -> Shards:
        """Shards that another graph left, carried by the bus if this one needs another layout."""
        slot, shards = source
        layout = self.program.leaves[leaf.value].layout
        for move in redistribute(slot.shape, slot.layout, layout, self.partition.settings.policy):
            shards = self.bus.run(Collective.of(move, slot.shape), shards, (leaf.name, "forward"))
        return shards

    def commit(self, outcome: Outcome) -> None:
        """Make a step's leaves, and the new values of its state, those of the next step."""
        held = dict(outcome.leaves)
        for result, shards in zip(self.graph.results, outcome.shards):
            if result.role == "state":
                held[self.program.leaves[self.graph.state[result.key].value]] = shards
        self._held = held

    def held(self, kind: str) -> dict[str, ShardedArray]:
        """The committed values of the leaves of a kind, by name. One not yet loaded has none."""
        found = {}
        for leaf in self.graph.leaves:
            if leaf.kind == kind and (slot := self.program.leaves[leaf.value]) in self._held:
                found[leaf.name] = as_array(slot, self._held[slot], self.bus)
        return found

    def hand_over(self) -> dict[str, Placed]:
        """The committed state by name, for another graph. Only the constants stay held here."""
        slots = self.program.leaves
        state = {name: slots[leaf.value] for name, leaf in self.graph.state.items()}
        placed = {name: Placed(slot, self._held[slot]) for name, slot in state.items()}
        constants = [slots[leaf.value] for leaf in self.graph.leaves if leaf.kind == "constant"]
        self._held = {slot: self._held[slot] for slot in constants}
        return placed
