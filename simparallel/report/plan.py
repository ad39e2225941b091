"""A Plan, which is what there is to know about a partitioned step, and its Explanation."""

from __future__ import annotations

import html
import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simparallel.bus import Event
from simparallel.host.files import write_atomically
from simparallel.planner import PlannedPartition, cost, strategy_file
from simparallel.planner.hazards import hazards
from simparallel.planner.lower import lower
from simparallel.planner.program import Transfer
from simparallel.planner.rulebook import Hazard, Strategy
from simparallel.report.facts import Facts, gather

if TYPE_CHECKING:
    from simparallel.report.text import Line

# How many operators a text lists by default.
TOP = 20


class Plan:
    """The strategies, collectives, cost, memory and hazards of one step. Get one from `sp.plan`.

    Printing a plan explains it, and it draws itself in a notebook.
    """

    def __init__(self, partition: PlannedPartition) -> None:
        self.partition, self._devices = partition, partition.settings.devices

    @property
    def devices(self) -> int:
        """The number of ranks."""
        return self._devices

    @cached_property
    def strategies(self) -> dict[str, Strategy]:
        """The strategy of each operator that takes one, by its path in the network."""
        return {node.name: strategy for node, strategy in self.partition.chosen.items()}

    @cached_property
    def collectives(self) -> tuple[Event, ...]:
        """The trace that a step will leave."""
        events = [x.event() for x in lower(self.partition).instructions if isinstance(x, Transfer)]
        return tuple(event for event in events if event)

    @cached_property
    def cost(self) -> float:
        """Modelled seconds per step on the `cluster`, on which nothing overlaps."""
        ledger, cluster = self.partition.ledger, self.partition.settings.cluster
        return sum(ledger.seconds.values()) + sum(
            cost.move_seconds(move, shift.tensor.shape, shift.tensor.dtype.itemsize, cluster)
            for shift in ledger.shifts
            for move in shift.moves
        )

    @cached_property
    def memory(self) -> int:
        """The modelled peak of bytes on one rank during a step."""
        return self.partition.ledger.peak.bytes

    @cached_property
    def gap(self) -> float | None:
        """The share of the cost that a better plan might save.

        It is 0 once the search has proven that there is none, and None if there was no search.
        """
        return self.partition.gap

    @cached_property
    def hazards(self) -> tuple[Hazard, ...]:
        """Where MindSpore's own sharded numbers would differ from the unsharded ones."""
        return tuple(hazards(self.partition))

    def save_strategies(self, path: str | os.PathLike[str]) -> None:
        """Write the strategies as JSON, which `strategies=` and `--strategies` apply by name."""
        strategy_file.write(path, self._named_strategies)

    @cached_property
    def _named_strategies(self) -> list[strategy_file.Named]:
        return self.partition.named_strategies()

    @cached_property
    def _facts(self) -> Facts:
        return gather(self.partition, self.hazards)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has every answer, and not the partition, whose graph holds the user's code."""
        answers = [name for name, x in vars(Plan).items() if isinstance(x, cached_property)]
        return {name: getattr(self, name) for name in ["_devices", *answers]}

    def __deepcopy__(self, memo: Any) -> Plan:
        return self  # it never changes

    def __str__(self) -> str:
        return str(explain(self))

    def _repr_html_(self) -> str:
        return explain(self)._repr_html_()

    def __repr__(self) -> str:
        return f"<Plan: {len(self.strategies)} operators on {self.devices} ranks>"


def explain(plan: Plan, against: Plan | None = None) -> Explanation:
    """Explain a plan: its operators, collectives, memory and hazards.

    With `against`, the explanation starts with how the plan differs from that one.
    """
    for given in (plan,) if against is None else (plan, against):
        if not isinstance(given, Plan):
            raise TypeError(f"explain takes plans, as sp.plan returns them, not {given!r}.")
    return Explanation(plan, against)


class Explanation:
    """What `sp.explain` returns. It prints as text, and draws itself in a notebook."""

    # Its methods import the renderers, which most programs never need.
    def __init__(self, plan: Plan, against: Plan | None = None) -> None:
        facts = plan._facts
        if against is not None:
            from simparallel.report.comparison import compared

            comparison = compared(facts.document, against._facts.document)
            facts = Facts({**facts.document, "comparison": comparison}, facts.layouts)
        self._facts = facts

    def text(self, top: int | None = TOP) -> str:
        """Plain text, with the `top` costliest operators, or with all if it is None."""
        return "\n".join("".join(text for text, _ in line) for line in styled_lines(self, top))

    def json(self) -> str:
        """Everything, in the versioned format that docs/explain.md describes."""
        return json.dumps(self._facts.document, indent=1) + "\n"

    def html(self) -> str:
        """One page that loads nothing from elsewhere."""
        from simparallel.report.page import page

        return page(self._facts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .html, .json or .txt file, whole or not at all."""
        formats = {".html": self.html, ".json": self.json, ".txt": lambda: self.text(None) + "\n"}
        render = formats.get(Path(path).suffix.lower())
        if render is None:
            raise ValueError(f"Cannot tell the format of {path}: end it in .html, .json or .txt.")
        write_atomically(path, render().encode())

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html())}" title="Plan" '
            'style="width:100%;height:760px;border:0"></iframe>'
        )


def styled_lines(explanation: Explanation, top: int | None) -> list[Line]:
    """The lines of its text, each as pieces of text with their styles in `rich`."""
    from simparallel.report.text import lines

    if top is not None and (type(top) is not int or top < 1):
        raise ValueError(f"top must be a positive int, or None for all, not {top!r}.")
    return lines(explanation._facts.document, top)
