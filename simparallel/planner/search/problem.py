"""A plan's cost and memory as functions of the choice of strategies.

These mirror `Plan.cost` and the Ledger, term for term.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.graph import Graph, Node, Value
from simparallel.host.types import Shape
from simparallel.layout import Layout
from simparallel.planner import cost
from simparallel.planner.demand import Demand, Lifetimes, Recorder
from simparallel.planner.program import Slot
from simparallel.planner.rulebook import Strategy
from simparallel.planner.search.sums import Choice, Shared, Sum, Table
from simparallel.planner.search.varying import Clock, Replay, Varying, combine
from simparallel.planner.settings import Settings


class _Copies(NamedTuple):
    """The (source, target) moves of one value that can occur, and when each is asked for."""

    value: Value
    numbers: dict[tuple[Layout, Layout], int]
    requests: list[tuple[int, Table]]


class Problem:
    """`objective` is the plan's seconds, plus `byte_seconds` for each byte that it redistributes.

    It is infinite where the partitioner refuses. `sizes` counts each choice's candidates.
    """

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        candidates: Mapping[Node, Sequence[Strategy]],
        byte_seconds: float,
        clock: Clock,
    ) -> None:
        self.graph, self.settings, self.candidates = graph, settings, candidates
        self._byte_seconds, self._clock = byte_seconds, clock
        self.sizes = [len(options) for options in candidates.values()]
        chosen = {
            node: Varying((n,), np.arange(len(options)), options) if options[1:] else options[0]
            for n, (node, options) in enumerate(candidates.items())
        }
        self._replay = replay = Replay(graph, settings, chosen, clock)
        # Layers repeat, and one layer's moves can be more than `price` remembers.
        self._prices: dict[tuple[Shape, int, Layout, Layout], cost.Price] = {}
        self._homes: dict[Value, Varying] = {}
        self._copies: dict[Node | Value, _Copies] = {}
        # For each node: its placement, its demand, and each output's (source, home).
        self._nodes: list[tuple[Varying, Varying, list[Varying]]] = []
        self.objective = Sum()
        recorder = Recorder(replay)
        for time, node in enumerate(graph.nodes):
            self._add_node(time, node, recorder)
        for result in graph.results:
            value, layouts = result.value, replay.evaluate(replay.result_layout, result)
            self._add_read(len(graph.nodes), value, layouts.map(lambda x: (None, x)), value)
        for value, numbers, requests in self._copies.values():
            weights = []
            for move in numbers:
                clock.check()
                weights.append(self._weigh(value, *move))
            self.objective.share(Shared([table for _, table in requests], np.array([0, *weights])))
        for refusals in replay.refusals:
            self.objective.add(Table.of(refusals, lambda error: math.inf if error else 0))

    def strategies(self, choice: Choice) -> dict[Node, Strategy]:
        return {node: options[n] for (node, options), n in zip(self.candidates.items(), choice)}

    def _home(self, value: Value) -> Varying:
        if value not in self._homes:
            self._homes[value] = self._replay.evaluate(self._replay.home, value)
        return self._homes[value]

    def _price(self, tensor: Value | Slot, source: Layout, target: Layout) -> cost.Price:
        key = tensor.shape, tensor.dtype.itemsize, source, target
        found = self._prices.get(key)
        if found is None:
            found = self._prices[key] = cost.price(
                *key, self.settings.policy, self.settings.cluster
            )
        return found

    def _weigh(self, tensor: Value | Slot, source: Layout, target: Layout) -> float:
        price = self._price(tensor, source, target)
        return price.seconds + price.redistributed * self._byte_seconds

    def _add_node(self, time: int, node: Node, recorder: Recorder) -> None:
        placements = self._replay.evaluate(self._replay.placements.get, node)
        demands = combine(lambda placed: recorder.demand(node, placed), [placements], self._clock)

        def own(demand: Demand) -> float:
            return demand.seconds + sum([self._weigh(x, x.layout, to) for x, to in demand.moves])

        self.objective.add(Table.of(demands, own))
        for value in dict.fromkeys(node.inputs):
            asked = [[read[1:] for read in x.reads if read.value is value] for x in demands.values]
            for turn in range(max(map(len, asked))):
                reads = [each[turn] if turn < len(each) else None for each in asked]
                varying = Varying(demands.scope, demands.index, reads).merged()
                self._add_read(time, value, varying, recorder.pool(node, value))
        outputs = []
        for index, value in enumerate(node.outputs):
            layouts = [demand.outputs[index] for demand in demands.values]
            made = Varying(demands.scope, demands.index, layouts).merged()
            outputs.append(self._add_output(value, made))
        self._nodes.append((placements, demands, outputs))

    def _add_output(self, value: Value, made: Varying) -> Varying:
        def move(source: Layout, home: Layout) -> tuple[Layout, Layout, float]:
            return source, home, 0.0 if source == home else self._weigh(value, source, home)

        moves = combine(move, [made, self._home(value)], self._clock)
        self.objective.add(Table.of(moves, lambda found: found[2]))
        return moves

    def _add_read(self, time: int, value: Value, reads: Varying, pool: Node | Value) -> None:
        _, numbers, requests = self._copies.setdefault(pool, _Copies(value, {}, []))

        def number(home: Layout, read: tuple[Layout | None, Layout] | None) -> int:
            if read is None or (source := read[0] or home) == read[1]:
                return 0
            return numbers.setdefault((source, read[1]), len(numbers) + 1)

        found = combine(number, [self._home(value), reads], self._clock).merged()
        requests.append((time, Table(found.scope, np.asarray(np.array(found.values)[found.index]))))

    def memory(self, time: int, rank: int) -> Sum:
        """The bytes that a rank holds while one node runs."""
        lifetimes, total = Lifetimes(self.graph), Sum()

        def held(value: Value, layout: Layout) -> int:
            return cost.shard_bytes(value, layout) if rank in layout.ranks else 0

        def passing(tensor: Value | Slot, source: Layout, target: Layout) -> int:
            return self._price(tensor, source, target).passing if rank in target.ranks else 0

        for value, (start, stop) in lifetimes.spans.items():
            if start <= time <= stop:
                total.add(Table.of(self._home(value), lambda home, x=value: held(x, home)))  # type: ignore[misc]
        for value, numbers, requests in self._copies.values():
            live = [x for at, x in requests if at <= time <= lifetimes.of_copy(value, at)[1]]
            if live and numbers:
                total.share(Shared(live, np.array([0.0, *[held(value, to) for _, to in numbers]])))
            for at, (scope, items) in requests:
                if at == time and numbers:
                    sizes = np.array([0.0, *[passing(value, *move) for move in numbers]])
                    total.add(Table(scope, np.asarray(sizes[items])))
        if time < lifetimes.end:
            placements, demands, outputs = self._nodes[time]
            if rank in placements.values[0].ranks:
                total.add(Table.of(demands, lambda demand: demand.scratch))
            total.add(
                Table.of(demands, lambda x: sum(passing(s, s.layout, to) for s, to in x.moves))
            )
            for value, moves in zip(self.graph.nodes[time].outputs, outputs):

                def leaving(move: Any, value: Value = value) -> int:
                    source, home, _ = move
                    return (
                        0 if source == home else held(value, source) + passing(value, source, home)
                    )

                total.add(Table.of(moves, leaving))
        return total
