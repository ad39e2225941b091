"""The page's drawings, as SVG: the graph's edges, the traffic map and memory over the step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from html import escape

from simparallel.host.memory import show_bytes
from simparallel.host.text import printable
from simparallel.report.facts import Document

# The height of a row of the graph, as in page.css, and the distance between its edges' lanes.
ROW, _LANE, _LANES = 28, 9, 10


def text(value: object) -> str:
    """Anything as HTML text, or as an attribute's value."""
    return escape(printable(str(value)))


def _svg(width: float, height: float, label: str, body: Sequence[str], name: str) -> str:
    return (
        f'<svg id="{name}" width="{width:g}" height="{height:g}" viewBox="0 0 {width:g} '
        f'{height:g}" role="img" aria-label="{label}">{"".join(body)}</svg>'
    )


def graph(document: Document, operators: list[Document]) -> str:
    """A dot for each row of operators, and an edge for each tensor. Long edges run in lanes."""
    rows = {operator["name"]: row for row, operator in enumerate(operators)}
    users: dict[int, dict[int, bool]] = {}
    for row, operator in enumerate(operators):
        moves = [document["redistributions"][index] for index in operator["redistributions"]]
        moved = {x["tensor"].removeprefix("gradient of ") for x in moves}
        for operand in operator["inputs"]:
            if (source := rows.get(operand["producer"], row)) < row:
                known = users.setdefault(source, {})
                known[row] = known.get(row, False) or operand["name"] in moved
    lanes: dict[int, int] = {}
    busy_until: list[int] = []
    for source in sorted(users):
        if (last := max(users[source])) > source + 1:
            lane = next((n for n, end in enumerate(busy_until) if end <= source), len(busy_until))
            busy_until[lane : lane + 1] = [last]
            lanes[source] = lane % _LANES + 1
    x = 8 + _LANE * max(lanes.values(), default=0)
    edges = []
    for source, targets in users.items():
        for row, costly in targets.items():
            top, bottom, side = source * ROW + ROW // 2, row * ROW + ROW // 2, x
            if row > source + 1:
                side = x - _LANE * lanes[source] - 3
            path = (
                f"M{x} {top}Q{side} {top} {side} {top + ROW // 2}V{bottom - ROW // 2}"
                f"Q{side} {bottom} {x} {bottom}"
            )
            edges.append((costly, f'<path class="{"moves" if costly else "stays"}" d="{path}"/>'))
    dots = [
        f'<circle class="{"moves" if operator["bytes"] else "stays"}" cx="{x}" '
        f'cy="{row * ROW + ROW // 2}" r="4"/>'
        for row, operator in enumerate(operators)
    ]
    body = [*[path for _, path in sorted(edges)], *dots]
    return _svg(x + 8, len(operators) * ROW, "The graph of operators", body, "edges")


def traffic(document: Document) -> str:
    matrix, width = document["traffic"]["bytes"], document["traffic"]["ranks_per_cell"]
    side, most = len(matrix), max(map(max, matrix))
    cell, left, top = 320 / side, 52, 34

    def ranks(index: int) -> str:
        last = min(index * width + width, document["devices"]) - 1
        return f"{index * width}-{last}" if width > 1 else str(index)

    body = [f'<rect class="empty" x="{left}" y="{top}" width="320" height="320"/>']
    for sender, row in enumerate(matrix):
        for receiver, size in enumerate(row):
            if size:
                tip = f"{ranks(sender)} to {ranks(receiver)}: {show_bytes(size)}"
                body.append(
                    f'<rect class="sent" x="{left + receiver * cell:g}" '
                    f'y="{top + sender * cell:g}" width="{cell:g}" height="{cell:g}" '
                    f'opacity="{_shade(size / most):.2f}"><title>{tip}</title></rect>'
                )
    per_node = document["cluster"]["ranks_per_node"]
    if per_node % width == 0 and 2 <= (node := per_node // width) < side:
        for at in range(node, side, node):
            body.append(f'<path class="seam" d="M{left + at * cell:g} {top}v320"/>')
            body.append(f'<path class="seam" d="M{left} {top + at * cell:g}h320"/>')
    for at in range(0, side, -(-side // 8)):
        middle = (at + 0.5) * cell
        body.append(f'<text x="{left + middle:g}" y="{top - 5}" class="mid">{at * width}</text>')
        body.append(
            f'<text x="{left - 5}" y="{top + middle + 4:g}" class="end">{at * width}</text>'
        )
    body.append(f'<text x="{left + 160}" y="11" class="mid">receiver</text>')
    body.append(f'<text transform="translate(11 {top + 160})rotate(-90)" class="mid">sender</text>')
    for step, share in enumerate((1, 0.25, 0.05) if most else ()):
        body.append(
            f'<rect class="sent" x="{left + step * 110}" y="{top + 330}" width="12" height="12" '
            f'opacity="{_shade(share):.2f}"/><text x="{left + step * 110 + 17}" y="{top + 340}">'
            f"{show_bytes(most * share)}</text>"
        )
    return _svg(left + 322, top + 346, "Bytes from each rank to each other", body, "traffic")


def _shade(share: float) -> float:
    return 0.1 + 0.9 * math.sqrt(share)


def memory(document: Document) -> str:
    """Stacked steps, one for each node in the order in which they run."""
    profile, limit = document["memory"], document["totals"]["memory_limit"]
    count, totals = len(profile["nodes"]), [sum(x) for x in zip(*profile["bytes"].values())]
    peak = max(totals)
    ceiling = max(peak, limit if limit and limit < 3 * peak else 0, 1) * 1.08
    left, width, top, height = 58, 660, 8, 326

    def x(time: float) -> str:
        return f"{left + width * time / count:.1f}"

    def y(size: float) -> float:
        return round(top + height * (1 - size / ceiling), 1)

    body, below = [], [0] * count
    unit = 10 ** math.floor(math.log10(ceiling / 2))
    step = unit * next(n for n in (1, 2, 5, 10) if ceiling / (unit * n) <= 6)
    for tick in range(math.floor(ceiling / step) + 1):
        size = tick * step
        body.append(f'<path class="grid" d="M{left} {y(size)}h{width}"/>')
        body.append(f'<text x="{left - 6}" y="{y(size) + 4}" class="end">{show_bytes(size)}</text>')
    layers = []
    for name, sizes in profile["bytes"].items():
        below = [a + b for a, b in zip(below, sizes)]
        steps, time = [], 0
        for level, run in itertools.groupby(map(y, below)):
            time += len(list(run))
            steps.append(f"V{level}H{x(time)}")
        layers.append(f'<path class="{name}" d="M{left} {y(0)}{"".join(steps)}V{y(0)}Z"/>')
    body += reversed(layers)
    start = 0
    for phase, members in itertools.groupby(profile["phases"]):
        stop = start + len(list(members))
        body.append(f'<path class="tick" d="M{x(start)} {y(0)}v6"/>')
        if (stop - start) * width > 56 * count:
            body.append(
                f'<text x="{x((start + stop) / 2)}" y="{y(0) + 16}" class="mid">{phase}</text>'
            )
        start = stop
    if limit and limit < ceiling:
        body.append(f'<path class="limit" d="M{left} {y(limit)}h{width}"/>')
        body.append(f'<text x="{left + 4}" y="{y(limit) - 4}">limit {show_bytes(limit)}</text>')
    at = totals.index(peak)
    anchor = "end" if at > 0.8 * count else "mid" if at > 0.2 * count else "start"
    body.append(f'<circle class="peak" cx="{x(at + 0.5)}" cy="{y(peak)}" r="3"/>')
    body.append(
        f'<text x="{x(at + 0.5)}" y="{y(peak) - 8}" class="{anchor} strong">'
        f"peak {show_bytes(peak)}</text>"
    )
    stride = -(-count // 330)
    for first in range(0, count, stride):
        time = max(range(first, min(first + stride, count)), key=totals.__getitem__)
        body.append(
            f'<rect class="probe" x="{x(first)}" y="{top}" width="{width * stride / count:.1f}" '
            f'height="{height}"><title>{text(profile["nodes"][time])}: {show_bytes(totals[time])}'
            "</title></rect>"
        )
    return _svg(left + width + 4, top + height + 22, "Memory over the step", body, "memory")
