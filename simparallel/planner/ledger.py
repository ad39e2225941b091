"""A plan's accounts, item by item: each node's compute, each redistribution, and memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from simparallel.graph import Node, Value
from simparallel.layout import Layout, Move, redistribute
from simparallel.planner import cost
from simparallel.planner.demand import Lifetimes, Read, Recorder
from simparallel.planner.partition import Partition
from simparallel.planner.program import Slot

CATEGORIES = ("state", "activations", "gradients", "communication")


class Shift(NamedTuple):
    """A change of layout for `node`. `role` is "input", "output", "inner" or "result"."""

    node: Node | None
    role: str
    tensor: Value | Slot
    source: Layout
    target: Layout
    moves: tuple[Move, ...]


class Peak(NamedTuple):
    bytes: int
    time: int
    rank: int


class Ledger:
    """`memory[rank]` has a row for each of CATEGORIES and a column for each node, and for the end.

    It lists the first rank of each set of ranks that tensors lie on: rank 0, without a pipeline.
    """

    def __init__(self, partition: Partition) -> None:
        self.partition, self.settings = partition, partition.settings
        self.seconds: dict[Node, float] = {}
        self.shifts: list[Shift] = []
        graph = partition.graph
        self._lifetimes = lifetimes = Lifetimes(graph)
        self._holds: list[tuple[range | tuple[int, ...], str, int, int, int]] = []
        self._copies: dict[tuple[Node | Value, Layout, Layout], tuple[Value, int, int]] = {}
        recorder = Recorder(partition)
        for time, node in enumerate(graph.nodes):
            self._add_node(time, node, recorder)
        for result in graph.results:
            value = result.value
            read = Read(value, None, partition.result_layout(result))
            self._add_read(lifetimes.end, value.node, "result", read, value)

        state = {leaf.value for leaf in graph.state.values()}
        for value, span in lifetimes.spans.items():
            backward = value.node and value.node.phase != "forward"
            category = "state" if value in state else "gradients" if backward else "activations"
            self._hold(value, partition.home(value), category, *span)
        for (_, _, layout), (value, start, stop) in self._copies.items():
            self._hold(value, layout, "communication", start, stop)
        self.memory = {rank: self._profile(rank) for rank in sorted({h[0][0] for h in self._holds})}

    @property
    def peak(self) -> Peak:
        """The most that any rank holds, when, and where."""
        totals = {rank: rows.sum(0) for rank, rows in self.memory.items()}
        peaks = [Peak(int(x.max()), int(x.argmax()), rank) for rank, x in totals.items()]
        return max(peaks, key=lambda peak: peak.bytes, default=Peak(0, 0, 0))

    def _add_node(self, time: int, node: Node, recorder: Recorder) -> None:
        placement = self.partition.placements[node]
        demand = recorder.demand(node, placement)
        self.seconds[node] = demand.seconds
        category = "activations" if node.phase == "forward" else "gradients"
        self._holds.append((placement.ranks, category, time, time, demand.scratch))
        for read in demand.reads:
            pool = recorder.pool(node, read.value)
            maker, role = (read.value.node, "output") if pool is node else (node, "input")
            self._add_read(time, maker, role, read, pool)
        for slot, layout in demand.moves:
            self._shift(node, "inner", slot, slot.layout, layout)
            self._pass(time, slot, slot.layout, layout)
        for value, layout in zip(node.outputs, demand.outputs):
            if layout != (home := self.partition.home(value)):
                self._shift(node, "output", value, layout, home)
                self._pass(time, value, layout, home)
                self._hold(value, layout, "communication", time, time)

    def _add_read(
        self, time: int, node: Node | None, role: str, read: Read, pool: Node | Value
    ) -> None:
        value, via, layout = read
        source = via or self.partition.home(value)
        if source == layout:
            return
        start, stop = self._lifetimes.of_copy(value, time)
        known = self._copies.get((pool, source, layout))
        if known is None:
            self._shift(node, role, value, source, layout)
        elif known[2] >= time:
            start = known[1]
        else:
            self._hold(value, layout, "communication", *known[1:])
        self._copies[pool, source, layout] = value, start, stop
        self._pass(time, value, source, layout)

    def _shift(
        self, node: Node | None, role: str, tensor: Value | Slot, source: Layout, target: Layout
    ) -> None:
        moves = redistribute(tensor.shape, source, target, self.settings.policy)
        self.shifts.append(Shift(node, role, tensor, source, target, moves))

    def _pass(self, time: int, tensor: Value | Slot, source: Layout, target: Layout) -> None:
        settings, itemsize = self.settings, tensor.dtype.itemsize
        price = cost.price(
            tensor.shape, itemsize, source, target, settings.policy, settings.cluster
        )
        self._holds.append((target.ranks, "communication", time, time, price.passing))

    def _hold(self, value: Value, layout: Layout, category: str, start: int, stop: int) -> None:
        self._holds.append((layout.ranks, category, start, stop, cost.shard_bytes(value, layout)))

    def _profile(self, rank: int) -> np.ndarray:
        # Python's integers, which no model overflows.
        changes = np.zeros((len(CATEGORIES), self._lifetimes.end + 2), object)
        for ranks, category, start, stop, size in self._holds:
            if size and rank in ranks:
                row = changes[CATEGORIES.index(category)]
                row[start] += size
                row[stop + 1] -= size
        return changes.cumsum(1)[:, :-1]
