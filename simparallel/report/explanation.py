"""A plan explained, alone or beside another."""

from __future__ import annotations

import html
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from simparallel.host.files import write_atomically
from simparallel.report.facts import Facts

if TYPE_CHECKING:
    from simparallel.report.text import Line

TOP = 20


class Explanation:
    """What `sp.explain` returns. It prints as text, and draws itself in a notebook."""

    # Its methods import the renderers, which most programs never need.
    def __init__(self, facts: Facts, against: Facts | None = None) -> None:
        if against is not None:
            from simparallel.report.comparison import compared

            comparison = compared(facts.document, against.document)
            facts = Facts({**facts.document, "comparison": comparison}, facts.layouts)
        self._facts = facts

    def lines(self, top: int | None = TOP) -> list[Line]:
        """The lines of `text`, each as pieces of text with their styles in `rich`."""
        from simparallel.report.text import lines

        if top is not None and (type(top) is not int or top < 1):
            raise ValueError(f"top must be a positive int, or None for all, not {top!r}.")
        return lines(self._facts.document, top)

    def text(self, top: int | None = TOP) -> str:
        """Plain text, with the `top` costliest operators, or with all if it is None."""
        return "\n".join("".join(text for text, _ in line) for line in self.lines(top))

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
