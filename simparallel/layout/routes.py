"""The exchange that always works: each rank receives the intersections of boxes it lacks."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simparallel.host.types import Shape
from simparallel.layout.layout import (
    Axes,
    Box,
    Layout,
    Ranges,
    Spans,
    coordinates,
    cut,
    extent,
    offsets,
)

_RECEIVERS = 256


class Piece(NamedTuple):
    """Part of `sender`'s shard, and where it goes in the receiver's. Both boxes are local."""

    sender: int
    source: Box
    target: Box


class Route(NamedTuple):
    """How one rank builds its new shard. Routes with equal `block` build the same box."""

    receiver: int
    block: int
    shape: Shape
    pieces: tuple[Piece, ...]


class _Overlap(NamedTuple):
    """Along one dimension: a holder's step from the first, what is taken there, and its place."""

    step: int
    take: slice
    put: slice


def routes(shape: Shape, source: Layout, target: Layout) -> tuple[Route, ...]:
    """One route per target rank. A rank takes from itself if it can, else from its replica set."""
    count = len(source.ranks)
    axes = sum(source.dims, ())
    steps, own = offsets(axes), coordinates(count, axes)
    overlaps = [
        _overlaps(source.spans(dim, size), target.spans(dim, size), offsets(source.dims[dim]))
        for dim, size in enumerate(shape)
    ]
    recipes = [_pieces(per_dim) for per_dim in itertools.product(*overlaps)]
    shapes = [extent(box) for box in target.boxes(shape)]
    positions = {rank: position for position, rank in enumerate(source.ranks)}
    result = []
    for index, (rank, block) in enumerate(zip(target.ranks, target.blocks)):
        position = positions.get(rank, index % count)
        origin = position - steps[own[position]]
        pieces = [Piece(source.ranks[origin + step], *boxes) for step, *boxes in recipes[block]]
        result.append(Route(rank, block, shapes[block], tuple(pieces)))
    return tuple(result)


def _pieces(per_dim: Sequence[Sequence[_Overlap]]) -> list[tuple[int, Box, Box]]:
    """One block's pieces: each one's holder, as a step from the first, and its two local boxes."""
    pieces = []
    for parts in itertools.product(*per_dim):
        step = sum([part.step for part in parts])
        pieces.append((step, tuple([x.take for x in parts]), tuple([x.put for x in parts])))
    return pieces


def flows(
    shape: Shape, source: Layout, target: Layout
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]]:
    """The senders, receivers and sizes of the pieces of `routes`, some receivers at a time.

    Thousands of ranks exchange millions of pieces, so these are arrays, padded with sizes of 0.
    """
    count, axes = len(source.ranks), sum(source.dims, ())
    positions = {rank: position for position, rank in enumerate(source.ranks)}
    seats = np.array([positions.get(rank, n % count) for n, rank in enumerate(target.ranks)])
    origins = seats - np.array(offsets(axes))[np.array(coordinates(count, axes))[seats]]
    tables = []
    for dim, size in enumerate(shape):
        found = _overlaps(
            source.spans(dim, size), target.spans(dim, size), offsets(source.dims[dim])
        )
        table = np.zeros((len(found), max(1, *map(len, found)), 2), np.intp)
        for row, parts in zip(table, found):
            for cell, (step, take, _) in zip(row, parts):
                cell[:] = step, take.stop - take.start
        tables.append((table, np.array(coordinates(len(target.ranks), target.dims[dim]))))
    holders, receivers = np.array(source.ranks), np.array(target.ranks)
    for first in range(0, len(receivers), _RECEIVERS):
        some = slice(first, first + _RECEIVERS)
        senders = origins[some, None]
        sizes = np.ones(senders.shape)
        for table, blocks in tables:
            pieces = table[blocks[some]]
            senders = (senders[:, :, None] + pieces[:, None, :, 0]).reshape(len(pieces), -1)
            sizes = (sizes[:, :, None] * pieces[:, None, :, 1]).reshape(len(pieces), -1)
        yield holders[senders], receivers[some, None], sizes


def _overlaps(held: Spans, wanted: Spans, steps: list[int]) -> list[list[_Overlap]]:
    """For each wanted interval, its overlaps with the held ones."""
    starts = [span.start for span in held]
    result = []
    for want in wanted:
        parts = []
        first = max(0, bisect.bisect_right(starts, want.start) - 1)
        last = bisect.bisect_left(starts, want.stop)
        for have, step in zip(held[first:last], steps[first:last]):
            low, high = max(have.start, want.start), min(have.stop, want.stop)
            if low < high:
                take = slice(low - have.start, high - have.start)
                parts.append(_Overlap(step, take, slice(low - want.start, high - want.start)))
        result.append(parts)
    return result


def lacking(shape: Shape, source: Layout, target: Layout) -> int:
    """The elements that target ranks do not hold yet, in total: the least that must move."""
    return _shortfall(shape, source, target)[0]


def most_lacking(shape: Shape, source: Layout, target: Layout) -> int:
    """The most elements that any one target rank does not hold yet."""
    return _shortfall(shape, source, target)[1]


@lru_cache(maxsize=4096)
def _shortfall(shape: Shape, source: Layout, target: Layout) -> tuple[int, int]:
    # A plan's totals can pass 2**63, and then take Python's integers.
    kind = np.int64 if math.prod(shape) * len(target.ranks) < 2**63 else object
    wanted = kept = np.ones(len(target.ranks), kind)
    shared: slice | NDArray[np.int64] = slice(None)
    if source.ranks != target.ranks:
        positions = {rank: position for position, rank in enumerate(source.ranks)}
        shared = np.array([positions.get(rank, -1) for rank in target.ranks])
        kept = np.where(shared >= 0, kept, 0)
    for dim, size in enumerate(shape):
        have, want = _bounds(source, dim, size)[:, shared], _bounds(target, dim, size)
        wanted = wanted * (want[1] - want[0])
        kept = kept * np.maximum(np.minimum(have[1], want[1]) - np.maximum(have[0], want[0]), 0)
    missing = wanted - kept
    return int(missing.sum()), int(missing.max())


def _bounds(layout: Layout, dim: int, size: int) -> NDArray[np.int64]:
    """The start and the stop of each position's interval, as two rows."""
    if layout.parts:
        layout.spans(dim, size)  # which refuses a strided dimension
    explicit = layout.ranges[dim] if layout.ranges else None
    return _intervals(len(layout.ranks), layout.dims[dim], size, layout.split, explicit)


@lru_cache(maxsize=1024)
def _intervals(
    count: int, axes: Axes, size: int, split: str, explicit: Ranges | None
) -> NDArray[np.int64]:
    table = explicit or [(span.start, span.stop) for span in cut(size, axes, split)]
    return np.array(table, np.int64)[list(coordinates(count, axes))].T.copy()
