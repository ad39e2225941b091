"""Plans a graph: settles every operator's strategy, and partitions the graph by them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from simparallel.graph import Graph, Node
from simparallel.planner import search, strategy_file
from simparallel.planner.ledger import Ledger
from simparallel.planner.partition import Partition, fixed_strategies
from simparallel.planner.settings import Settings


class PlannedPartition(Partition):
    """The Partition under the given strategies, with default or searched ones for the rest.

    `given` has the nodes whose strategy the user chose. `gap` is the share of the cost that a
    better plan might save, or None if there was no search.
    """

    def __init__(self, graph: Graph, settings: Settings) -> None:
        chosen = fixed_strategies(graph, settings)
        if settings.strategies:
            _require_applied(settings, chosen)
        self.given = {node for node in chosen if node.strategy is not None}
        self.gap: float | None = None
        if settings.mode == "auto_parallel":
            chosen, self.gap = search.choose(graph, settings, chosen)
        super().__init__(graph, settings, chosen)
        limit = settings.memory_limit
        if limit is not None and (needed := self.ledger.peak.bytes) > limit:
            raise search.does_not_fit("This plan does not fit", "it", needed, settings)

    @cached_property
    def ledger(self) -> Ledger:
        """The modelled time, traffic and memory."""
        return Ledger(self)

    def named_strategies(self) -> list[strategy_file.Named]:
        """The entries of a strategies file that gives this partition again."""
        read = self.settings.reads_out_strategies
        entries = []
        for node, strategy in self.chosen.items():
            # One that this plan did not read is saved as removed, so that no other mode reads it.
            out = node.out_strategy if read or node.out_strategy is None else ()
            entries.append(strategy_file.Named(node.name, strategy, out))
        return entries


def _require_applied(settings: Settings, placed: Iterable[Node]) -> None:
    """MindSpore passes over some strategies in the code. One given by name must take effect."""
    names = {node.name for node in placed}
    for name, _, out_strategy, origin in settings.strategies if settings.partitions else ():
        if name not in names:
            raise ValueError(
                f"{origin}: {name!r} follows its neighbours in {settings.mode} mode, so this "
                "strategy would be ignored. Remove it, or use auto_parallel mode."
            )
        if out_strategy and not settings.reads_out_strategies:
            raise ValueError(
                f"{origin}: MindSpore ignores the out_strategy of {name!r} in auto_parallel mode. "
                "Remove it, or use semi_auto_parallel mode or rules='any'."
            )
