"""Shows what the ranks of a script sent to each other, and where they stood if they stopped."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from simparallel.host.memory import show_bytes
from simparallel.host.sites import show_site
from simparallel.layout.names import show_ranks
from simparallel.ranks.forked.log import Log
from simparallel.ranks.posts import Post
from simparallel.report import charts
from simparallel.report.charts import text
from simparallel.report.traffic import CELLS
from simparallel.report.words import counted

FORMAT_VERSION = 1
Document = dict[str, Any]
# The calls of each rank that a timeline shows, and the ranks whose traffic fits a terminal.
_CALLS, _COLUMNS = 8, 8
_BOX, _ROW, _LEFT = 104, 34, 110


def document(log: Log, per_node: int, fault: str) -> Document:
    calls = [
        {
            "kind": origin.kind,
            "site": show_site(origin.site).removeprefix(" at "),
            "phase": origin.phase,
            "members": origin.members,
            "count": count,
            "bytes": log.bytes[origin],
        }
        for origin, count in log.calls.items()
    ]
    return {
        "version": FORMAT_VERSION,
        "devices": log.ranks,
        "cluster": {"ranks_per_node": per_node},
        "calls": sorted(calls, key=lambda row: -row["bytes"]),  # type: ignore[operator]
        "traffic": _traffic(log),
        "timeline": _timeline(log),
        "fault": fault or None,
    }


def _traffic(log: Log) -> Document:
    """`bytes[sender][receiver]`. A collective's bytes are spread evenly over its pairs."""
    width = -(-log.ranks // CELLS)
    side = -(-log.ranks // width)
    total = np.zeros((side, side))
    for (direction, ranks), size in log.flows.items():
        root, others, everyone = (
            np.bincount(np.array(x) // width, minlength=side) for x in (ranks[:1], ranks[1:], ranks)
        )
        if direction == "among":
            pairs = np.outer(everyone, everyone) - np.diag(everyone)
        else:
            pairs = np.outer(root, others) if direction == "from" else np.outer(others, root)
        total += pairs * (size / max(pairs.sum(), 1))
    return {"ranks_per_cell": width, "bytes": np.rint(total).astype(int).tolist()}


def _timeline(log: Log) -> list[Document]:
    """A row for each set of ranks that made the same last calls, and stand at the same one."""
    calls: list[list[str]] = [[] for _ in range(log.ranks)]
    for match in log.recent:
        for post in match:
            calls[post.rank].append(_call(post))
    rows: dict[tuple[Any, ...], list[int]] = {}
    for rank, made in enumerate(calls):
        stand = log.stands.get(rank, "returned")
        waits = isinstance(stand, Post)
        end = _call(stand) if isinstance(stand, Post) else stand
        rows.setdefault((tuple(made[-_CALLS:]), end, waits), []).append(rank)
    return [
        {"ranks": ranks, "calls": list(made), "end": end, "waits": waits}
        for (made, end, waits), ranks in rows.items()
    ]


def _call(post: Post) -> str:
    kind, peer = post.request.kind, post.request.peer
    if post.group is None:
        kind += f" {'to' if kind == 'send' else 'from'} {peer if peer >= 0 else 'any'}"
    return kind + show_site(post.site)


def _heading(facts: Document) -> str:
    count, size = (sum(row[key] for row in facts["calls"]) for key in ("count", "bytes"))
    return f"{counted(facts['devices'], 'rank')}, {counted(count, 'call')}, {show_bytes(size)}"


def _rows(facts: Document, top: int | None) -> list[list[str]]:
    head = ["call", "line", "pass", "ranks", "count", "bytes"]
    keys = ("kind", "site", "phase", "members", "count")
    rows = [[*(str(x[key]) for key in keys), show_bytes(x["bytes"])] for x in facts["calls"][:top]]
    return [head, *rows]


def lines(facts: Document, top: int | None) -> Iterator[str]:
    yield _heading(facts)
    yield from ("", "Collectives", *_aligned(_rows(facts, top)))
    if top is not None and len(facts["calls"]) > top:
        yield f"  and {len(facts['calls']) - top} more (--all)"
    if facts["devices"] <= _COLUMNS:
        matrix = facts["traffic"]["bytes"]
        cells = [[show_bytes(size) if size else "-" for size in row] for row in matrix]
        head = ["", *[f"to {rank}" for rank in range(len(matrix))]]
        rows = [[f"from {rank}", *row] for rank, row in enumerate(cells)]
        yield from ("", "Traffic", *_aligned([head, *rows]))
    if facts["fault"]:
        yield from ("", "Timeline")
        rows = []
        for row in facts["timeline"]:
            kinds = " > ".join(call.partition(" at ")[0] for call in row["calls"][-4:])
            end = f"WAITS in {row['end']}" if row["waits"] else row["end"]
            rows.append([show_ranks(row["ranks"]), kinds, f"> {end}"])
        yield from _aligned(rows)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def as_json(facts: Document) -> str:
    return json.dumps(facts, indent=1) + "\n"


def page(facts: Document) -> str:
    style = (resources.files("simparallel.report") / "page.css").read_text("utf-8")
    head, *rows = _rows(facts, None)
    table = "".join(
        f"<tr>{''.join(f'<{tag}>{text(cell)}</{tag}>' for cell in row)}</tr>"
        for tag, row in (("th", head), *[("td", row) for row in rows])
    )
    cards = {"Timeline": _drawn_timeline(facts["timeline"])}
    cards |= {"Collectives": f"<table>{table}</table>", "Traffic": charts.traffic(facts)}
    if facts["fault"]:
        report = "\n".join(map(text, facts["fault"].splitlines()))
        cards = {"Fault": f'<pre style="white-space:pre-wrap">{report}</pre>', **cards}
    body = "".join(
        f'<section class="card"><h2>{title}</h2><div class="scroll">{content}</div></section>'
        for title, content in cards.items()
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{_heading(facts)}</title><style>{style}</style></head>"
        f"<body><main><h1>{_heading(facts)}</h1>{body}</main></body></html>\n"
    )


def _drawn_timeline(rows: list[Document]) -> str:
    """Time runs to the right, and every row ends in the last column."""
    columns = max(len(row["calls"]) for row in rows) + 1
    shapes = []
    for index, row in enumerate(rows):
        y = index * _ROW
        shapes.append(f'<text x="0" y="{y + 19}">{text(show_ranks(row["ranks"]))}</text>')
        calls = [*row["calls"], row["end"]]
        for column, call in enumerate(calls, columns - len(calls)):
            x, (kind, _, site) = _LEFT + column * _BOX, call.partition(" at ")
            colour = "#d33" if column == columns - 1 and row["waits"] else "#888"
            shapes.append(
                f'<g><title>{text(call)}</title><rect x="{x}" y="{y}" width="{_BOX - 4}" '
                f'height="{_ROW - 4}" rx="4" fill="{colour}" opacity="0.25"/>'
                f'<text x="{x + 4}" y="{y + 12}">{text(kind[:16])}</text>'
                f'<text x="{x + 4}" y="{y + 25}">{text(site[-16:])}</text></g>'
            )
    width, height = _LEFT + columns * _BOX, len(rows) * _ROW
    return (
        f'<svg id="timeline" width="{width}" height="{height}" role="img" '
        f'aria-label="The last calls of each rank">{"".join(shapes)}</svg>'
    )
