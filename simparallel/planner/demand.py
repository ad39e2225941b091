"""What one placed node needs, found by lowering it while its neighbours' layouts are left open."""

from __future__ import annotations

from typing import NamedTuple

from simparallel.bus import Cause
from simparallel.graph import Graph, Node, Value
from simparallel.layout import Layout
from simparallel.operators.accumulate import Accumulate
from simparallel.planner import cost
from simparallel.planner.lower import Lowering
from simparallel.planner.partition import Partition
from simparallel.planner.placement import Placement
from simparallel.planner.program import Compute, Slot

# Stands for a value's home layout.
_HOME = Layout(range(0), ())


class Read(NamedTuple):
    """A copy of `value` in `layout`, made from its copy in `via`, or from its home."""

    value: Value
    via: Layout | None
    layout: Layout


class Demand(NamedTuple):
    """A node's share of a step.

    `seconds` is its compute. `moves` and `scratch` (bytes per rank) are inside its expansion.
    Its `reads` are shared with other nodes, and its `outputs` have yet to be moved home.
    """

    seconds: float
    moves: tuple[tuple[Slot, Layout], ...]
    scratch: int
    reads: tuple[Read, ...]
    outputs: tuple[Layout, ...]


class Recorder(Lowering):
    """The lowering, noting each change of layout in place of making it."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition, float64=False, observed=False)
        self._cluster = partition.settings.cluster

    def demand(self, node: Node, placement: Placement) -> Demand:
        self.instructions, self.copies = [], {}
        self.homes = {value: self.slot(value, _HOME) for value in node.inputs}
        self._outer = {slot: value for value, slot in self.homes.items()}
        self._reads: list[Read] = []
        self._moves: list[tuple[Slot, Layout]] = []
        self._outputs: list[Slot] = []
        self._placed = placement.outputs
        self.node(node, placement, [_HOME] * len(node.outputs), (node.owner, node.phase))
        calls = [x for x in self.instructions if isinstance(x, Compute)]
        made = {slot for call in calls for slot in call.writes}.union(self.copies.values())
        inner = made.difference(self._outer, self._outputs)
        return Demand(
            sum([cost.compute_seconds(x.node, x.placement, self._cluster) for x in calls]),
            tuple(self._moves),
            sum([cost.shard_bytes(slot, slot.layout) for slot in inner]),
            tuple(self._reads),
            tuple([slot.layout for slot in self._outputs]),
        )

    def pool(self, node: Node, value: Value) -> Node | Value:
        """Reads with one pool share their moves.

        A value is its own pool. But a sum adds the terms that lie alike before it moves them.
        """
        summed = type(node.op) is Accumulate and value in self.partition.deferrable
        return node if summed else value

    def fetch(self, slot: Slot, layout: Layout, cause: Cause) -> Slot:
        if layout is _HOME:
            if slot.layout is _HOME:  # an expansion that hands an input back
                slot = self.fetch(slot, self._placed[len(self._outputs)], cause)
            self._outputs.append(slot)
            return slot
        if slot.layout is layout or slot.layout == layout:
            return slot
        if (slot, layout) not in self.copies:
            copy = self.copies[slot, layout] = Slot(slot.shape, slot.dtype, layout)
            if slot in self._outer:
                value = self._outer[copy] = self._outer[slot]
                self._reads.append(
                    Read(value, None if slot.layout is _HOME else slot.layout, layout)
                )
            else:
                self._moves.append((slot, layout))
        return self.copies[slot, layout]


class Lifetimes:
    """When tensors are held. Time counts nodes, and the results are handed back at `end`.

    A value is held from its node to its last reader, and state throughout. An operator that writes
    state does so in place. A moved copy is held until the value's last reader before the update.
    """

    def __init__(self, graph: Graph) -> None:
        self.end = end = len(graph.nodes)
        self.spans = {leaf.value: (0, end if leaf.kind == "state" else 0) for leaf in graph.leaves}
        self._last: dict[Value, int] = {}
        self._last_before_update: dict[Value, int] = {}
        for time, node in enumerate(graph.nodes):
            self._last.update(dict.fromkeys(node.inputs, time))
            if node.phase != "update":
                self._last_before_update.update(dict.fromkeys(node.inputs, time))
            written = node.op.writes.values()
            for index, value in enumerate(node.outputs):
                if index not in written:
                    self.spans[value] = (time, time)
        results = {result.value for result in graph.results}
        for value, (start, stop) in self.spans.items():
            self.spans[value] = (
                start,
                end if value in results else max(stop, self._last.get(value, 0)),
            )

    def of_copy(self, value: Value, time: int) -> tuple[int, int]:
        """The span of a copy that is asked for at `time`."""
        last = self._last_before_update.get(value, -1)
        return time, last if time <= last else max(time, self._last.get(value, 0))
