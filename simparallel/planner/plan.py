"""A Plan: how one step is sharded, worked out from shapes alone."""

from __future__ import annotations

from functools import cached_property

from simparallel.bus import Event
from simparallel.graph import Graph
from simparallel.planner import cost
from simparallel.planner.hazards import hazards
from simparallel.planner.lower import lower
from simparallel.planner.partition import Partition, fixed_strategies
from simparallel.planner.program import Compute, Program, Transfer
from simparallel.planner.rulebook import Hazard, Strategy
from simparallel.planner.search import choose
from simparallel.planner.settings import Settings


class Plan:
    """The strategies, collectives, cost and hazards of one step. Get one from `sp.plan`."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        chosen = fixed_strategies(graph, settings)
        if settings.mode == "auto_parallel":
            chosen = choose(graph, settings, chosen)
        self._partition = Partition(graph, settings, chosen)

    @property
    def devices(self) -> int:
        """The number of ranks."""
        return self._partition.settings.devices

    @cached_property
    def strategies(self) -> dict[str, Strategy]:
        """The strategy of each operator that takes one, by its path in the network."""
        return {node.name: strategy for node, strategy in self._partition.chosen.items()}

    @cached_property
    def collectives(self) -> tuple[Event, ...]:
        """The trace that a step will leave."""
        events = [x.event() for x in self._program.instructions if isinstance(x, Transfer)]
        return tuple(event for event in events if event)

    @cached_property
    def cost(self) -> float:
        """Modelled seconds per step."""
        calls = [x for x in self._program.instructions if isinstance(x, Compute)]
        computing = sum(cost.compute_seconds(call.node, call.placement) for call in calls)
        return computing + sum(
            cost.transfer_seconds(e.bytes, self.devices) for e in self.collectives
        )

    @cached_property
    def hazards(self) -> tuple[Hazard, ...]:
        """Where MindSpore's own sharded numbers would differ from the unsharded ones."""
        return tuple(hazards(self._partition))

    @cached_property
    def _program(self) -> Program:
        return lower(self._partition)

    def __repr__(self) -> str:
        return f"<Plan: {len(self.strategies)} operators on {self.devices} ranks>"
