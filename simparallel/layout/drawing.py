"""A picture of which ranks hold which slice of a tensor, as SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from html import escape
from typing import Protocol

from simparallel.host.types import Shape

# Beyond this many slices only the first are drawn, and a grid wider or taller is wrapped.
_MOST, _SIDE = 256, 16
_GAP, _CHARACTER = 2, 6.7


class Drawable(Protocol):
    """What a picture reads of a Layout, which draws itself with this module."""

    @property
    def ranks(self) -> Sequence[int]: ...
    @property
    def splits(self) -> Shape: ...
    @property
    def blocks(self) -> Sequence[int]: ...
    @property
    def copies(self) -> int: ...
    @property
    def partial(self) -> object: ...
    @property
    def reduction(self) -> str: ...
    @property
    def parts(self) -> object: ...
    def spans(self, dim: int, size: int) -> Sequence[slice]: ...


def _label(ranks: Sequence[int], most: int = 4) -> str:
    """Ascending ranks in short, such as "0-3" or "1,5,..,29"."""
    if len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"{ranks[0]}-{ranks[-1]}"
    if len(ranks) <= most:
        return ",".join(map(str, ranks))
    return f"{ranks[0]},{ranks[1]},..,{ranks[-1]}"


def describe(layout: Drawable) -> str:
    """A caption for the picture."""
    cuts = [f"dimension {d} cut {n} ways" for d, n in enumerate(layout.splits) if n > 1]
    parts = [", ".join(cuts) or "whole"]
    if layout.partial:
        parts.append(f"{layout.reduction} still pending")
    if layout.copies > 1:
        parts.append(f"{layout.copies} copies")
    if math.prod(layout.splits) > _MOST:
        parts.append(f"the first {_MOST} slices are shown")
    return "; ".join(parts)


def draw(layout: Drawable, shape: Shape | None = None) -> str:
    """One cell per slice, labelled with its ranks and coloured by the first of them.

    The leading cut dimensions run down and the others across. Too long a side wraps, as text does.
    """
    splits = layout.splits
    holders: list[list[int]] = [[] for _ in range(min(math.prod(splits), _MOST))]
    for rank, number in zip(layout.ranks, layout.blocks):
        if number < _MOST:
            holders[number].append(rank)
    cut = [dim for dim, count in enumerate(splits) if count > 1]
    across = cut[len(cut) // 2 :] if len(cut) > 1 or cut[:1] != [0] else []
    columns = math.prod([splits[dim] for dim in across])
    if max(columns, len(holders) // columns) > (_SIDE if len(cut) > 1 else _SIDE // 2):
        columns = 8 if len(holders) <= 128 else _SIDE
    rows = -(-len(holders) // columns)
    labels = [_label(sorted(ranks), 4 if columns <= 4 else 2) for ranks in holders]
    width = max(round(max(map(len, labels)) * _CHARACTER) + 10, 160 // columns)
    height = max(18, 64 // rows)
    cells, blocks = [], itertools.product(*map(range, splits))
    first, count = min(layout.ranks), max(layout.ranks) - min(layout.ranks) + 1
    for number, (ranks, label, block) in enumerate(zip(holders, labels, blocks)):
        x, y = number % columns * (width + _GAP), number // columns * (height + _GAP)
        hue = (210 + 320 * (min(ranks) - first) // count) % 360
        tip = f"{_slice(layout, shape, block)} on rank {_label(sorted(ranks), 32)}"
        cells.append(
            f'<g><title>{escape(tip)}</title><rect x="{x}" y="{y}" width="{width}" '
            f'height="{height}" rx="3" fill="hsl({hue} 65% 80%)"/>'
            f'<text x="{x + width / 2:g}" y="{y + height / 2 + 4:g}">{label}</text></g>'
        )
    size = columns * (width + _GAP) - _GAP, rows * (height + _GAP) - _GAP
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" '
        'role="img" aria-label="{2}" font-family="monospace" font-size="11" text-anchor="middle" '
        'fill="#1b2230">{3}</svg>'
    ).format(*size, escape(describe(layout)), "".join(cells))


def _slice(layout: Drawable, shape: Shape | None, block: tuple[int, ...]) -> str:
    if shape is None or layout.parts:
        return f"block {list(block)}"
    spans = [layout.spans(dim, size)[n] for dim, (size, n) in enumerate(zip(shape, block))]
    return f"[{', '.join(f'{span.start}:{span.stop}' for span in spans)}]"


def figure(layout: Drawable, shape: Shape | None = None) -> str:
    """The picture with its caption, as HTML for a notebook."""
    caption = escape(f"{layout}: {describe(layout)}")
    return (
        f'<figure style="margin:0">{draw(layout, shape)}<figcaption>{caption}</figcaption></figure>'
    )
