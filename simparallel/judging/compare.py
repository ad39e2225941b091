"""Element-wise comparison, and the assembly of shards that goes before it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from simparallel import kernels
from simparallel.bus import Shards
from simparallel.dtypes import FLOAT64, DType, limits
from simparallel.host import threads
from simparallel.host.types import Array, Shape
from simparallel.judging.tolerance import Tolerance, largest_finite
from simparallel.layout import Layout, part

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
    """The global array, from each box's first holder, and the first replica that differs.

    Raises ValueError for a shard of the wrong shape or dtype, which NumPy would make fit.
    """
    boxes, shards = layout.boxes(shape), list(shards)
    whole = np.empty(shape, dtype) if len(boxes) > 1 else None
    holders: dict[int, int] = {}
    dissent, copies = None, []
    for rank, block in zip(layout.ranks, layout.blocks):
        first, shard = holders.setdefault(block, rank), shards[rank]
        if first == rank:
            place = shard if whole is None else whole[boxes[block]]
            wanted = shape if whole is None else place.shape
            if shard.shape != wanted or shard.dtype != dtype:
                raise ValueError(
                    f"rank {rank} holds {shard.dtype}{list(shard.shape)}, not {dtype}{list(wanted)}"
                )
            if whole is not None:
                copies.append((place, shard))
        elif shards[first] is not shard and not identical(shards[first], shard):
            dissent = dissent or Dissent(first, rank)
    if whole is None:
        return shards[layout.ranks[0]], dissent
    threads.run_all(np.copyto, copies, whole.size)
    return whole, dissent


def misplaced(whole: Array, layout: Layout, shards: Shards) -> list[int]:
    """The ranks whose shards are not, bit for bit, their boxes of `whole`."""
    boxes, shards, verdicts, ranks = layout.boxes(whole.shape), list(shards), {}, []
    for rank, block in zip(layout.ranks, layout.blocks):
        key = block, id(shards[rank])
        if key not in verdicts:
            verdicts[key] = identical(part(whole, boxes[block]), shards[rank])
        if not verdicts[key]:
            ranks.append(rank)
    return ranks


def pending(layout: Layout, shards: Shards) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each block, with each group of ranks whose shards are distinct terms of it."""
    blocks, seen = dict(zip(layout.ranks, layout.blocks)), set()
    for group in layout.groups(layout.partial):
        key = blocks[group[0]], *[id(shards[rank]) for rank in group]
        if key not in seen:
            seen.add(key)
            yield key[0], group


def compare(actual: Array, expected: Array, allowed: Any) -> tuple[float, Difference | None]:
    """The largest error, and the difference if there is one. NaN and infinity must coincide."""
    if expected.dtype.kind != "f":
        wrong = np.asarray(actual != expected)
        return 0.0, Difference(actual, expected, 0, wrong) if wrong.any() else None
    with np.errstate(all="ignore"):
        error = np.abs(actual - expected)
        worst = float(error.max(initial=0))
        if worst == 0 or (worst < np.inf and (error <= allowed).all()):
            return worst, None
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        wrong = np.asarray(~(same | ((error <= allowed) & np.isfinite(error))))
    difference = Difference(actual, expected, allowed, wrong) if wrong.any() else None
    return largest_finite(error), difference


def within(
    actual: Array, expected: Array, sizes: Any, allowed: Tolerance, stored: DType = FLOAT64
) -> tuple[float, float, Difference | None]:
    """`compare` of float64 arrays within `allowed.of(abs(sizes))`, and the largest size.

    `actual` was rounded to `stored`, so it is rightly infinite where that cannot hold the value.
    """
    if sizes is not expected and not (
        type(sizes) is ndarray and sizes.dtype is FLOAT64 and sizes.shape == expected.shape
    ):
        sizes = np.asarray(sizes, FLOAT64)
        if sizes.shape != expected.shape:
            sizes = np.broadcast_to(sizes, expected.shape)
    worst, peak, doubts = kernels.compare.scan(
        actual.ravel(), expected.ravel(), sizes.ravel(), allowed.relative, allowed.floor
    )
    if not doubts:
        return worst, peak, None
    # An infinite size would allow anything, and one that is NaN nothing.
    sizes = np.abs(np.where(np.isfinite(sizes), sizes, expected))
    bounds = allowed.of(sizes)
    beyond = np.isinf(actual) & (np.sign(actual) * expected + bounds > limits(stored)[2])
    worst, difference = compare(actual, np.where(beyond, actual, expected), bounds)
    return worst, largest_finite(sizes), difference
