"""Figures and names in words, alike in the terminal and on the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from simparallel.host.memory import show_bytes
from simparallel.report.facts import Document

CAVEAT = "Times and memory come from a model that has not been calibrated on accelerators."
LEGEND = (
    "In a layout, n@s cuts a dimension n ways between ranks that are s apart; - leaves it whole."
)


def show_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}" if seconds < 999.5 else f"{seconds:.0f} s"
    return f"{seconds * 1e9:.3g} ns" if seconds else "0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def seconds_of(operator: Document) -> float:
    return float(operator["compute_seconds"] + operator["communication_seconds"])


def show_strategy(strategy: Sequence[Sequence[int]] | None) -> str:
    return "" if strategy is None else str(tuple(map(tuple, strategy))).replace(", ", ",")


def show_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def show_collectives(moved: Document) -> str:
    return ", ".join(
        f"{x['kind']} of {x['group_size']}" if x["group_size"] else x["kind"]
        for x in moved["collectives"]
    )


def show_excess(figures: Document) -> str:
    """Bytes as a multiple of their lower bound."""
    return f"{figures['bytes'] / figures['least_bytes']:.2f}x" if figures["least_bytes"] else "-"


def show_change(document: Document, moved: Document) -> str:
    source, target = (document["layouts"][moved[end]]["text"] for end in ("source", "target"))
    return f"{source} -> {target}"


def heading(document: Document) -> str:
    ranks = counted(document["devices"], "rank")
    return f"{ranks}, {document['mode']}, rules={document['rules']}"


def show_search(document: Document) -> str:
    search = document["search"]
    if search is None:
        return ""
    best = "least redistribution" if search["mode"] == "sharding_propagation" else "lowest cost"
    if search["gap"] == 0:
        return f"The search proved that this plan has the {best}."
    return f"The search stopped early, at most {search['gap']:.1%} from the {best}."


def grouped_hazards(document: Document) -> Iterator[tuple[str, str, str]]:
    """Each distinct hazard's kind, the operators that have it, and its message."""
    places: dict[tuple[str, str], list[str]] = {}
    for hazard in document["hazards"]:
        places.setdefault((hazard["kind"], hazard["message"]), []).append(hazard["operator"])
    for (kind, message), (first, *others) in places.items():
        yield kind, f"{first} and {len(others)} more" if others else first, message


def compared_totals(document: Document) -> Iterator[tuple[str, str, str, str]]:
    """Each total's name, this plan's, the other's, and the change from the other."""
    rows: list[tuple[str, str, Any]] = [
        ("step", "seconds", show_seconds),
        ("compute", "compute_seconds", show_seconds),
        ("communication", "communication_seconds", show_seconds),
        ("collectives", "collectives", str),
        ("moved", "bytes", show_bytes),
        ("peak memory", "memory", show_bytes),
    ]
    for label, key, show in rows:
        this, other = document["totals"][key], document["comparison"]["totals"][key]
        yield label, show(this), show(other), f"{this / other - 1:+.1%}" if other else "-"


def compared_operators(document: Document) -> Iterator[tuple[str, ...]]:
    """Each differing operator's name, then this plan's and the other's strategy, time and bytes."""

    def cells(side: Document | None) -> tuple[str, str, str]:
        if side is None:
            return "absent", "", ""
        strategy = show_strategy(side["strategy"]) or "follows"
        return strategy, show_seconds(side["seconds"]), show_bytes(side["bytes"])

    for change in document["comparison"]["operators"]:
        yield change["name"], *cells(change["this"]), *cells(change["other"])
