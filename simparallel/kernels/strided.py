"""One strided copy, which transposes, tiles, slices and pastes elements of any dtype.

A *walk* is a table with one column per merged dimension, innermost first, whose rows hold the
sizes, the source's strides and the target's strides. Its last column holds the number of planes
(of the two innermost dimensions), and where the source and the target start.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from simparallel.host.types import Array, Shape
from simparallel.kernels.jit import kernel

# For each dimension, what a part takes of a whole: a range, one index (which drops the
# dimension), or None (a dimension of size 1 that the whole lacks).
Picks = tuple[range | int | None, ...]
# One dimension of a copy: its size, the source's stride and the target's stride.
Column = tuple[int, int, int]

_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# A transposed plane is copied in strips of this many columns, which stay in the cache.
_STRIP = 16


def bits(array: Array) -> Array:
    """The elements as unsigned integers, so that dtypes of one size share a compiled kernel."""
    return array.view(_BITS[array.itemsize])


def transpose(x: Array, out: Array, order: Shape) -> None:
    _run(_transposing(x.shape, order), x, out)


def tile(x: Array, out: Array) -> None:
    """Repeat x until it fills `out`. Dimensions are matched from the right."""
    if out.size:
        _run(_tiling(x.shape, out.shape), x, out)


def cut(whole: Array, part: Array, picks: Picks, whole_at: Shape, part_at: Shape) -> None:
    """part = whole[picks], where two shards that lie at the given offsets overlap."""
    _run(_picking(picks, whole.shape, whole_at, part.shape, part_at, False), whole, part)


def paste(whole: Array, part: Array, picks: Picks, whole_at: Shape, part_at: Shape) -> None:
    """whole[picks] = part, where two shards that lie at the given offsets overlap."""
    _run(_picking(picks, whole.shape, whole_at, part.shape, part_at, True), part, whole)


def diagonal(square: Array, line: Array, first: Shape, into_square: bool) -> None:
    """Copy between line[i] and square[i, first + i], where i stands for all of line's indices."""
    walk = _diagonal(square.shape, first, into_square)
    _run(walk, *((line, square) if into_square else (square, line)))


def _run(walk: Array, source: Array, target: Array) -> None:
    _copy(walk, bits(source.ravel()), bits(target.ravel()))


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


@lru_cache(maxsize=4096)
def _transposing(shape: Shape, order: Shape) -> Array:
    strides, sizes = _strides(shape), tuple([shape[dim] for dim in order])
    return _walk(list(zip(sizes, [strides[dim] for dim in order], _strides(sizes))))


@lru_cache(maxsize=4096)
def _tiling(shape: Shape, full: Shape) -> Array:
    shape = (1,) * (len(full) - len(shape)) + shape
    columns = []
    for size, total, read, write in zip(shape, full, _strides(shape), _strides(full)):
        columns += [(total // size, 0, size * write), (size, read, write)]
    return _walk(columns)


@lru_cache(maxsize=8192)
def _picking(
    picks: Picks, whole: Shape, whole_at: Shape, part: Shape, part_at: Shape, pasting: bool
) -> Array:
    outer, inner = zip(whole_at, whole, _strides(whole)), zip(part_at, part, _strides(part))
    columns, whole_start, part_start = [], 0, 0
    for pick in picks:
        low, count, stride = (0, 1, 0) if pick is None else next(outer)
        first, held, step = (0, 1, 0) if isinstance(pick, int) else next(inner)
        places = pick if isinstance(pick, range) else range(pick or 0, (pick or 0) + 1)
        places = places[first : first + held]
        edges = (low, low + count) if places.step > 0 else (low + count - 1, low - 1)
        skipped, reached = (len(range(places.start, edge, places.step)) for edge in edges)
        places = places[skipped:reached]
        whole_start += (places.start - low) * stride
        part_start += skipped * step
        columns.append((len(places), places.step * stride, step))
    return _walk(columns, whole_start, part_start, pasting)


@lru_cache(maxsize=1024)
def _diagonal(square: Shape, first: Shape, into_square: bool) -> Array:
    ndim, strides = len(first), _strides(square)
    along = [row + column for row, column in zip(strides, strides[ndim:])]
    start = sum([index * stride for index, stride in zip(first, strides[ndim:])])
    return _walk(list(zip(square, along, _strides(square[:ndim]))), start, 0, into_square)


def _walk(columns: Sequence[Column], read: int = 0, write: int = 0, back: bool = False) -> Array:
    """The walk of these dimensions, outermost first. With `back`, source and target swap."""
    if any(size == 0 for size, _, _ in columns):
        return np.zeros((3, 3), np.int64)
    if back:
        columns, read, write = [(size, b, a) for size, a, b in columns], write, read
    merged: list[Column] = []
    for size, a, b in reversed(columns):
        if merged and (a, b) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        elif size > 1:
            merged.append((size, a, b))
    merged[1:] = sorted(merged[1:], key=lambda column: column[1] != 1)
    merged += [(1, 0, 0)] * (2 - len(merged))
    planes = math.prod([size for size, _, _ in merged[2:]])
    return np.ascontiguousarray(np.array([*merged, (planes, read, write)], np.int64).T)


@kernel
def _copy(walk: Array, source: Array, target: Array) -> None:
    width, read, write = walk[0, 0], walk[1, 0], walk[2, 0]
    strip = _STRIP if walk[1, 1] == 1 and read > 1 else max(width, 1)
    for plane in range(walk[0, -1]):
        start, begin, rest = walk[1, -1], walk[2, -1], plane
        for dim in range(2, walk.shape[1] - 1):
            start += rest % walk[0, dim] * walk[1, dim]
            begin += rest % walk[0, dim] * walk[2, dim]
            rest //= walk[0, dim]
        for left in range(0, width, strip):
            count = min(strip, width - left)
            for row in range(walk[0, 1]):
                i = start + row * walk[1, 1] + left * read
                j = begin + row * walk[2, 1] + left * write
                # Unsigned indices spare Numba's test for negative ones, which stops vectorising.
                if read == 1 and write == 1:
                    for k in range(count):
                        target[np.uint64(j + k)] = source[np.uint64(i + k)]
                else:
                    for k in range(count):
                        target[np.uint64(j + k * write)] = source[np.uint64(i + k * read)]
