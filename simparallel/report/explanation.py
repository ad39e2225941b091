"""A plan explained, alone or beside another."""

from __future__ import annotations

import html
import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from simparallel.host.files import write_atomically
from simparallel.planner import Plan

if TYPE_CHECKING:
    from simparallel.report.facts import Facts
    from simparallel.report.text import Line

TOP = 20


def explain(plan: Plan, against: Plan | None = None) -> Explanation:
    """Explain a plan: its operators, collectives, memory and hazards.

    With `against`, the explanation starts with how the plan differs from that one.
    """
    for given in (plan, *([] if against is None else [against])):
        if not isinstance(given, Plan):
            raise TypeError(f"explain takes plans, as sp.plan returns them, not {given!r}.")
    return Explanation(plan, against)


class Explanation:
    """What `sp.explain` returns. It prints as text, and draws itself in a notebook."""

    # Its methods import the renderers, which most programs never need.
    def __init__(self, plan: Plan, against: Plan | None = None) -> None:
        self._plan, self._against = plan, against

    @cached_property
    def _facts(self) -> Facts:
        from simparallel.report.comparison import compared
        from simparallel.report.facts import gather

        facts = gather(self._plan)
        if self._against is not None:
            facts.document["comparison"] = compared(facts.document, gather(self._against).document)
        return facts

    def _lines(self, top: int | None) -> list[Line]:
        from simparallel.report.text import lines

        if top is not None and (type(top) is not int or top < 1):
            raise ValueError(f"top must be a positive int, or None for all, not {top!r}.")
        return lines(self._facts.document, top)

    def text(self, top: int | None = TOP) -> str:
        """Plain text, with the `top` costliest operators, or with all if it is None."""
        return "\n".join("".join(text for text, _ in line) for line in self._lines(top))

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
