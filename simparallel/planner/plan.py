"""A Plan: how one step is sharded, worked out from shapes alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

from simparallel.bus import Event
from simparallel.graph import Graph, Node
from simparallel.planner import cost, search, strategy_file
from simparallel.planner.hazards import hazards
from simparallel.planner.ledger import Ledger
from simparallel.planner.lower import lower
from simparallel.planner.partition import Partition, fixed_strategies
from simparallel.planner.program import Program, Transfer
from simparallel.planner.rulebook import Hazard, Strategy
from simparallel.planner.settings import Settings


class Plan:
    """The strategies, collectives, cost, memory and hazards of one step. Get one from `sp.plan`.

    Printing a plan explains it, and it draws itself in a notebook.
    """

    # `report.explain`, which is a room above and sets this itself.
    _explain: ClassVar[Callable[..., Any]]
    # Each is shown every new plan.
    _observers: ClassVar[list[Callable[[Plan], None]]] = []

    def __init__(self, graph: Graph, settings: Settings) -> None:
        if settings.strategies:
            strategy_file.impose(settings.strategies, graph)
        chosen = fixed_strategies(graph, settings)
        if settings.strategies:
            _require_applied(settings, chosen)
        self._given = {node for node in chosen if node.strategy is not None}
        self._gap: float | None = None
        if settings.mode == "auto_parallel":
            chosen, self._gap = search.choose(graph, settings, chosen)
        self.partition = Partition(graph, settings, chosen)
        if settings.memory_limit is not None and self.memory > settings.memory_limit:
            raise search.does_not_fit("This plan does not fit", "it", self.memory, settings)
        for observer in self._observers:
            observer(self)

    @property
    def devices(self) -> int:
        """The number of ranks."""
        return self.partition.settings.devices

    @cached_property
    def strategies(self) -> dict[str, Strategy]:
        """The strategy of each operator that takes one, by its path in the network."""
        return {node.name: strategy for node, strategy in self.partition.chosen.items()}

    @cached_property
    def collectives(self) -> tuple[Event, ...]:
        """The trace that a step will leave."""
        events = [x.event() for x in self._program.instructions if isinstance(x, Transfer)]
        return tuple(event for event in events if event)

    @cached_property
    def cost(self) -> float:
        """Modelled seconds per step on the `cluster`, on which nothing overlaps."""
        cluster = self.partition.settings.cluster
        return sum(self._ledger.seconds.values()) + sum(
            cost.move_seconds(move, shift.tensor.shape, shift.tensor.dtype.itemsize, cluster)
            for shift in self._ledger.shifts
            for move in shift.moves
        )

    @cached_property
    def memory(self) -> int:
        """The modelled peak of bytes on one rank during a step."""
        return self._ledger.peak.bytes

    @property
    def gap(self) -> float | None:
        """The share of the cost that a better plan might save.

        It is 0 once the search has proven that there is none, and None if there was no search.
        """
        return self._gap

    @cached_property
    def hazards(self) -> tuple[Hazard, ...]:
        """Where MindSpore's own sharded numbers would differ from the unsharded ones."""
        return tuple(hazards(self.partition))

    def save_strategies(self, path: str | os.PathLike[str]) -> None:
        """Write the strategies as JSON, which `strategies=` and `--strategies` apply by name."""
        read = _reads_out_strategies(self.partition.settings)
        entries = []
        for node, strategy in self.partition.chosen.items():
            # One that this plan did not read is saved as removed, so that no other mode reads it.
            out = node.out_strategy if read or node.out_strategy is None else ()
            entries.append(strategy_file.Named(node.name, strategy, out))
        strategy_file.write(path, entries)

    @cached_property
    def _program(self) -> Program:
        return lower(self.partition)

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.partition)

    def __str__(self) -> str:
        return str(Plan._explain(self))

    def _repr_html_(self) -> str:
        page: str = Plan._explain(self)._repr_html_()
        return page

    def __repr__(self) -> str:
        return f"<Plan: {len(self.strategies)} operators on {self.devices} ranks>"


def _reads_out_strategies(settings: Settings) -> bool:
    return not (settings.mindspore and settings.mode == "auto_parallel")


def _require_applied(settings: Settings, placed: Iterable[Node]) -> None:
    """MindSpore passes over some strategies in the code. One given by name must take effect."""
    names = {node.name for node in placed}
    for name, _, out_strategy, origin in settings.strategies if settings.partitions else ():
        if name not in names:
            raise ValueError(
                f"{origin}: {name!r} follows its neighbours in {settings.mode} mode, so this "
                "strategy would be ignored. Remove it, or use auto_parallel mode."
            )
        if out_strategy and not _reads_out_strategies(settings):
            raise ValueError(
                f"{origin}: MindSpore ignores the out_strategy of {name!r} in auto_parallel mode. "
                "Remove it, or use semi_auto_parallel mode or rules='any'."
            )
