"""A plan as lines of text. Styles travel beside the text, so no name is ever read as markup."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from simparallel.host.memory import show_bytes
from simparallel.host.text import printable
from simparallel.report import words
from simparallel.report.facts import Document
from simparallel.report.words import counted, seconds_of, show_seconds

# Pieces of text, each with its style in rich's terms.
Line = list[tuple[str, str]]
_EDGES, _WIDTH = 5, 100


def lines(document: Document, top: int | None) -> list[Line]:
    found = list(_summary(document))
    if "comparison" in document:
        found += _comparison(document, top)
    found += [*_hazards(document), *_edges(document), *_operators(document, top)]
    found += [[], [(words.LEGEND, "dim")], [(words.CAVEAT, "dim")]]
    return [[(printable(text), style) for text, style in line] for line in found]


def _title(text: str) -> list[Line]:
    return [[], [(text, "bold")]]


def _table(rows: Iterable[Sequence[str]], align: str, indent: int = 2) -> list[Line]:
    """Columns as wide as their cells. `align` has "<" or ">" for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    texts = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths)) for row in cells]
    return [[(" " * indent + text.rstrip(), "")] for text in texts]


def _summary(document: Document) -> Iterator[Line]:
    totals, memory = document["totals"], document["memory"]
    yield [(f"Plan for {words.heading(document)}", "bold")]
    held = [sum(column) for column in zip(*memory["bytes"].values())]
    limit = f", limit {show_bytes(totals['memory_limit'])}" if totals["memory_limit"] else ""
    split = (show_seconds(totals[f"{part}_seconds"]) for part in ("compute", "communication"))
    rows = [
        ("step", show_seconds(totals["seconds"]), "compute {}, communication {}".format(*split)),
        (
            "moved",
            show_bytes(totals["bytes"]),
            f"{counted(totals['collectives'], 'collective')}, "
            f"lower bound {show_bytes(totals['least_bytes'])}",
        ),
        (
            "memory",
            show_bytes(totals["memory"]),
            f"peak per rank, at {memory['nodes'][held.index(max(held))]}{limit}",
        ),
    ]
    yield from _table(rows, "<><")
    if search := words.show_search(document):
        yield [(f"  {search}", "yellow" if document["search"]["gap"] else "green")]


def _comparison(document: Document, top: int | None) -> Iterator[Line]:
    yield from _title(f"Against the plan for {words.heading(document['comparison'])}")
    yield from _table([("", "this", "other", "change"), *words.compared_totals(document)], "<>>>")
    changes = list(words.compared_operators(document))
    if not changes:
        yield [("  Every operator has the same strategy and moves the same bytes.", "")]
        return
    yield []
    head = ("operator", "this", "time", "moved", "other", "time", "moved")
    yield from _table([head, *changes[:top]], "<<>><>>")
    if top and len(changes) > top:
        yield [(f"  and {len(changes) - top} more", "dim")]


def _hazards(document: Document) -> Iterator[Line]:
    if document["hazards"]:
        yield from _title("Hazards: where MindSpore's own numbers would differ")
    for kind, where, message in words.grouped_hazards(document):
        yield [(f"  {kind}", "yellow"), (f"  {where}" if where else "", "")]
        yield from ([(f"    {part}", "")] for part in textwrap.wrap(message, _WIDTH - 4))


def _edges(document: Document) -> Iterator[Line]:
    moved = document["redistributions"][:_EDGES]
    if not moved:
        return
    yield from _title("Costliest edges")
    rows = [
        (
            show_seconds(x["seconds"]),
            show_bytes(x["bytes"]),
            words.show_excess(x),
            x["phase"],
            words.show_collectives(x),
            x["tensor"] + (f" into {x['operator']}" if x["role"] == "input" else ""),
        )
        for x in moved
    ]
    head = ("time", "moved", "of bound", "phase", "collectives", "tensor")
    yield from _table([head, *rows], ">>><<<")


def _operators(document: Document, top: int | None) -> Iterator[Line]:
    operators = document["operators"]
    shown = [x for x in operators if x["bytes"] or (x["phase"] == "forward" and x["inputs"])]
    if top is not None and len(shown) > top:
        title = f"The {top} costliest of {len(shown)} operators"
        shown = sorted(shown, key=seconds_of, reverse=True)[:top]
    else:
        title = "Operators"
    yield from _title(f"{title}, each with its backward pass")
    for operator in shown:
        yield from _operator(document, operator)
    if rest := len(operators) - len(shown):
        seconds = max(sum(map(seconds_of, operators)) - sum(map(seconds_of, shown)), 0)
        yield [(f"  {rest} more, with constants and updates: {show_seconds(seconds)}", "dim")]


def _operator(document: Document, operator: Document) -> Iterator[Line]:
    strategy = f"{words.show_strategy(operator['strategy'])} {operator['origin']}".strip()
    yield [
        (f"  {operator['name']}", "bold cyan"),
        (f"  {operator['type']}  {strategy}", ""),
        (f"  {operator['source']}" if operator["source"] else "", "dim"),
    ]
    figures = (
        f"{show_seconds(seconds_of(operator))}, moves {show_bytes(operator['bytes'])}, "
        f"{show_bytes(operator['memory'])} held while it runs"
    )
    yield [(f"    {figures}", "dim")]
    rows = [
        (
            side,
            f"{x['dtype']} {words.show_shape(x['shape'])}",
            document["layouts"][x["layout"]]["text"],
            f"local {words.show_shape(x['local_shape'])}",
            x["name"] if side == "in" else "",
        )
        for side in ("in", "out")
        for x in operator[f"{side}puts"]
    ]
    yield from _table(rows, "<<<<<", 4)
    for index in operator["redistributions"]:
        moved = document["redistributions"][index]
        yield [
            (f"    {moved['phase']} {words.show_collectives(moved)}", "magenta"),
            (f", {show_bytes(moved['bytes'])}: {moved['tensor']}", ""),
            (f"  {words.show_change(document, moved)}", "dim"),
        ]
