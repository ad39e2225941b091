"""Element-wise comparison, and the assembly of shards that goes before it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from simparallel.bus import Shards
from simparallel.checking.tolerance import largest_finite
from simparallel.graph.dtypes import DType
from simparallel.host.buffers import Array
from simparallel.layout import Layout, Shape, part

_SMALL = 1 << 14


class Difference(NamedTuple):
    """Where `actual` is wrong, and the error that was `allowed`. The arrays have global shape."""

    actual: Array
    expected: Array
    allowed: Any
    wrong: Array


class Dissent(NamedTuple):
    """Two ranks that should hold the same bits, and do not."""

    first: int
    second: int


def identical(a: Array, b: Array) -> bool:
    """Bit for bit."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.size < _SMALL:
        return a.tobytes() == b.tobytes()
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())


def assemble(
    shape: Shape, dtype: DType, layout: Layout, shards: Shards
) -> tuple[Array, Dissent | None]:
    """The global array, from each box's first holder, and the first replica that differs."""
    boxes = layout.boxes(shape)
    whole = shards[layout.ranks[0]] if len(boxes) == 1 else np.empty(shape, dtype)
    holders: dict[int, int] = {}
    dissent = None
    for rank, block in zip(layout.ranks, layout.blocks):
        first = holders.setdefault(block, rank)
        if first == rank:
            if len(boxes) > 1:
                whole[boxes[block]] = shards[rank]
        elif shards[first] is not shards[rank] and not identical(shards[first], shards[rank]):
            dissent = dissent or Dissent(first, rank)
    return whole, dissent


def misplaced(whole: Array, layout: Layout, shards: Shards) -> list[int]:
    """The ranks whose shards are not, bit for bit, their boxes of `whole`."""
    boxes, verdicts, ranks = layout.boxes(whole.shape), {}, []
    for rank, block in zip(layout.ranks, layout.blocks):
        key = block, id(shards[rank])
        if key not in verdicts:
            verdicts[key] = identical(part(whole, boxes[block]), shards[rank])
        if not verdicts[key]:
            ranks.append(rank)
    return ranks


def compare(actual: Array, expected: Array, allowed: Any) -> tuple[float, Difference | None]:
    """The largest error, and the difference if there is one. NaN and infinity must coincide."""
    if expected.dtype.kind != "f":
        wrong = np.asarray(actual != expected)
        return 0.0, Difference(actual, expected, 0, wrong) if wrong.any() else None
    error = np.abs(actual - expected)
    worst = float(error.max())
    if worst == 0 or (worst < np.inf and (error <= allowed).all()):
        return worst, None
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    wrong = np.asarray(~(same | ((error <= allowed) & np.isfinite(error))))
    return largest_finite(error), Difference(
        actual, expected, allowed, wrong
    ) if wrong.any() else None
