"""A plan as one HTML page. Every name passes through `text`, and only its own script runs."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from simparallel.host.memory import show_bytes
from simparallel.layout import drawing
from simparallel.report import charts, words
from simparallel.report.charts import text
from simparallel.report.facts import Document, Facts
from simparallel.report.words import counted, seconds_of, show_seconds

_EDGES, _CHANGES = 6, 12


def page(facts: Facts) -> str:
    style, script = (
        (resources.files("simparallel.report") / name).read_text("utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>Plan for {text(words.heading(facts.document))}</title>"
        f"<style>{style}</style></head><body><main>{''.join(_Page(facts).body())}</main>"
        f"<script>{script}</script></body></html>\n"
    )


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int]) -> str:
    """The cells are HTML already."""

    def row(cells: Sequence[str], tag: str) -> str:
        marks = [' class="number"' if n in numeric else "" for n in range(len(cells))]
        return f"<tr>{''.join(f'<{tag}{m}>{c}</{tag}>' for c, m in zip(cells, marks))}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(head, "th")}{body}</table></div>'


def _card(title: str, note: str, content: str) -> str:
    return f'<section class="card"><h2>{title} <small>{note}</small></h2>{content}</section>'


def _key(*names: str) -> str:
    return "".join(f'<span class="key"><i class="{name}"></i>{name}</span>' for name in names)


def _bar(most: float, **parts: float) -> str:
    shares = [(name, 100 * size / most) for name, size in parts.items() if size]
    pieces = [f'<i class="{name}" style="width:{share:.1f}%"></i>' for name, share in shares]
    return f'<span class="bar">{"".join(pieces)}</span>'


class _Page:
    def __init__(self, facts: Facts) -> None:
        self.document, self.layouts = facts
        self.operators = [
            x
            for x in self.document["operators"]
            if x["bytes"] or (x["phase"] == "forward" and x["inputs"])
        ]
        self.rows = {operator["name"]: row for row, operator in enumerate(self.operators)}
        # Each picture is stored once, and the script copies it to where it is shown.
        self.pictures: dict[tuple[int, tuple[int, ...]], int] = {}

    def body(self) -> Iterator[str]:
        document = self.document
        yield f"<h1>Plan for {text(words.heading(document))}</h1>"
        yield f'<p class="lead">{text(words.show_search(document))} {words.CAVEAT}</p>'
        yield self.tiles()
        if "comparison" in document:
            yield self.comparison()
        if document["hazards"]:
            yield self.hazards()
        if document["redistributions"]:
            yield self.edges()
        if self.operators:
            yield f'<div class="pair graph">{self.graph()}{self.details()}</div>'
        width = document["traffic"]["ranks_per_cell"]
        note = "bytes in one step" + (f", {width} ranks to a cell" if width > 1 else "")
        traffic = _card("Traffic", note, charts.traffic(document))
        note = f"rank {document['memory']['rank']} {_key(*document['memory']['bytes'])}"
        memory = _card("Memory", note, charts.memory(document))
        yield f'<div class="pair charts">{traffic}{memory}</div>'
        yield f'<p class="lead">{words.LEGEND}</p>'
        for (layout, shape), number in self.pictures.items():
            picture = drawing.draw(self.layouts[layout], shape)
            yield f'<template id="picture-{number}">{picture}</template>'

    def tiles(self) -> str:
        totals = self.document["totals"]
        parts = {name: totals[f"{name}_seconds"] for name in ("compute", "communication")}
        limit = totals["memory_limit"]
        tiles = [
            ("Step", show_seconds(totals["seconds"]), _bar(totals["seconds"], **parts)),
            ("Communication", show_seconds(parts["communication"]),
             counted(totals["collectives"], "collective")),
            ("Moved", show_bytes(totals["bytes"]),
             f"lower bound {show_bytes(totals['least_bytes'])}"),
            ("Peak memory per rank", show_bytes(totals["memory"]),
             f"limit {show_bytes(limit)}" if limit else "no limit"),
        ]  # fmt: skip
        cells = ['<div class="card">{}<b>{}</b>{}</div>'.format(*tile) for tile in tiles]
        return f'<div class="tiles">{"".join(cells)}</div>'

    def link(self, operator: str, label: str) -> str:
        if operator not in self.rows:
            return text(label)
        return f'<a href="#operators" data-row="{self.rows[operator]}">{text(label)}</a>'

    def comparison(self) -> str:
        document = self.document
        totals = _table(("", "this", "other", "change"), words.compared_totals(document), (1, 2, 3))
        changes = [
            (self.link(name, name), *map(text, cells))
            for name, *cells in words.compared_operators(document)
        ]
        head = ("operator", "this", "time", "moved", "other", "time", "moved")
        tables = _table(head, changes[:_CHANGES], (2, 3, 5, 6)) if changes else ""
        if rest := changes[_CHANGES:]:
            more = _table(head, rest, (2, 3, 5, 6))
            tables += f"<details><summary>{len(rest)} more</summary>{more}</details>"
        note = f"against the plan for {text(words.heading(document['comparison']))}"
        return _card(
            "Comparison", note, f'<div class="pair versus">{totals}<div>{tables}</div></div>'
        )

    def hazards(self) -> str:
        items = [
            f"<li><b>{text(kind)}</b> <code>{text(where)}</code><br>{text(message)}</li>"
            for kind, where, message in words.grouped_hazards(self.document)
        ]
        note = "where MindSpore's own numbers would differ"
        return _card("Hazards", note, f'<ul class="hazards">{"".join(items)}</ul>')

    def edges(self) -> str:
        moved = self.document["redistributions"]
        rows = [
            (
                self.link(x["operator"], x["tensor"]),
                x["phase"],
                words.show_collectives(x),
                f"<code>{text(words.show_change(self.document, x))}</code>",
                show_bytes(x["bytes"]),
                words.show_excess(x),
                show_seconds(x["seconds"]),
                _bar(moved[0]["seconds"], communication=x["seconds"]),
            )
            for x in moved[:_EDGES]
        ]
        head = ("tensor", "phase", "collectives", "layouts", "moved", "of bound", "time", "")
        return _card(
            "Costliest edges", f"{len(rows)} of {len(moved)}", _table(head, rows, (4, 5, 6))
        )

    def graph(self) -> str:
        most = max(map(seconds_of, self.operators))
        rows = []
        for row, x in enumerate(self.operators):
            bar = _bar(most, compute=x["compute_seconds"], communication=x["communication_seconds"])
            first = " data-costliest" if seconds_of(x) == most else ""
            rows.append(
                f'<button data-row="{row}"{first}><span class="name" title="{text(x["name"])}">'
                f'<bdi>{text(x["name"])}</bdi></span><span class="type">{text(x["type"])}</span>'
                f"<code>{words.show_strategy(x['strategy'])}</code>{bar}</button>"
            )
        edges = charts.graph(self.document, self.operators)
        content = f'<div id="operators">{edges}<div class="rows">{"".join(rows)}</div></div>'
        note = f"{counted(len(rows), 'operator')} {_key('compute', 'communication')}"
        return _card("Graph", note, content)

    def details(self) -> str:
        templates = [
            f'<template id="operator-{row}">{self.operator(x)}</template>'
            for row, x in enumerate(self.operators)
        ]
        empty = "<noscript>Scripts are off, so an operator's slices cannot be shown.</noscript>"
        return f'<section class="card" id="detail">{empty}</section>{"".join(templates)}'

    def operator(self, x: Document) -> str:
        strategy = f"<code>{words.show_strategy(x['strategy'])}</code> {x['origin']}"
        figures = (
            f"{show_seconds(seconds_of(x))} with its backward pass, "
            f"moves {show_bytes(x['bytes'])}, {show_bytes(x['memory'])} held while it runs"
        )
        operands = [self.operand(side, y) for side in ("in", "out") for y in x[f"{side}puts"]]
        moves = [self.document["redistributions"][index] for index in x["redistributions"]]
        rows = [
            (
                y["phase"],
                f"{words.show_collectives(y)}<br><small>{text(y['tensor'])}<br>"
                f"<code>{text(words.show_change(self.document, y))}</code></small>",
                show_bytes(y["bytes"]),
                words.show_excess(y),
                show_seconds(y["seconds"]),
            )
            for y in moves
        ]
        head = ("phase", "collectives", "moved", "of bound", "time")
        return (
            f"<h2>{text(x['name'])} <small>{text(x['type'])} {text(x['source'] or '')}</small></h2>"
            f'<p>{strategy}<br>{figures}</p><div class="operands">{"".join(operands)}</div>'
            f"{_table(head, rows, (2, 3, 4)) if rows else ''}"
        )

    def operand(self, side: str, x: Document) -> str:
        number = self.pictures.setdefault((x["layout"], tuple(x["shape"])), len(self.pictures))
        shapes = f"{words.show_shape(x['shape'])}, local {words.show_shape(x['local_shape'])}"
        layout = self.document["layouts"][x["layout"]]["text"]
        name = text(x["name"]) if side == "in" else ""
        return (
            f"<figure><figcaption><b>{side}</b> {name}<br>{text(x['dtype'])} {shapes}"
            f'</figcaption><div data-picture="{number}"></div><small><code>{text(layout)}</code>'
            f"<br>{drawing.describe(self.layouts[x['layout']])}</small></figure>"
        )
