"""How one plan differs from another."""

from __future__ import annotations

from simparallel.report.facts import Document
from simparallel.report.words import seconds_of


def compared(plan: Document, other: Document) -> Document:
    """The other plan's totals, and the operators that differ, the largest change in time first."""
    ours, theirs = ({x["name"]: x for x in each["operators"]} for each in (plan, other))
    changes = []
    for name in {**ours, **theirs}:
        this, that = _summary(ours.get(name)), _summary(theirs.get(name))
        if not (this and that) or any(this[key] != that[key] for key in ("strategy", "bytes")):
            changes.append({"name": name, "this": this, "other": that})

    def change(item: Document) -> float:
        this, that = (item[side]["seconds"] if item[side] else 0 for side in ("this", "other"))
        return abs(this - that)

    changes.sort(key=change, reverse=True)
    head = {key: other[key] for key in ("devices", "mode", "rules", "cluster", "totals")}
    return {**head, "operators": changes}


def _summary(operator: Document | None) -> Document | None:
    if operator is None:
        return None
    figures = {key: operator[key] for key in ("strategy", "bytes", "memory")}
    return {**figures, "seconds": seconds_of(operator)}
