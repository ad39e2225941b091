"""Reading and writing at indices, and finding the indices of the largest elements.

A table has the shape (outer, rows, inner), and what is taken from it (outer, n, inner). `places`
are rows of the table, or -1 for none. They have the shape (1, n, 1) if they name whole rows, and
(outer, n, inner) if each element has its own. Only `locate` makes them, so they are in bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.kernels import stretches
from simparallel.kernels.jit import at, helper, kernel
from simparallel.kernels.strided import bits


@kernel
def locate(points: Array, bounds: Array, wrap: bool, places: Array) -> int:
    """Number the points (n, k) in row-major order within a shard, and give the others -1.

    For each coordinate, the rows of `bounds` hold the value that stands for 0, the global size,
    and the shard's offset and size. With `wrap`, negative coordinates count from the end.
    Returns the flat position of a coordinate that is outside the global size, or -1.
    """
    wrong = -1
    for i in range(points.shape[0]):
        place = 0
        for dim in range(points.shape[1]):
            index = points[i, dim] - bounds[0, dim]
            if wrap and index < 0:
                index += bounds[1, dim]
            if wrong < 0 and not 0 <= index < bounds[1, dim]:
                wrong = i * points.shape[1] + dim
            index -= bounds[2, dim]
            held = place >= 0 and 0 <= index < bounds[3, dim]
            place = place * bounds[3, dim] + index if held else -1
        places[i] = place
    return wrong


def take(table: Array, places: Array, out: Array) -> None:
    """out = table[places], with zeros where there is no place."""
    _take(bits(table), places, bits(out))


def scatter(scalar: Callable[..., Any], table: Array, places: Array, values: Array) -> None:
    """table[places] = scalar(table[places], values), one place after another."""
    loop = stretches.loop(scalar, table.dtype, values.dtype, table.dtype)
    target, source = table.ravel().view(np.uint8), frozen(values.ravel().view(np.uint8))
    _scatter(loop, target, table.shape[1], frozen(places.ravel()), source, *values.shape)


@kernel
def _take(table: Array, places: Array, out: Array) -> None:
    whole_rows = places.size == places.shape[1]
    for o in range(out.shape[0]):
        for n in range(out.shape[1]):
            if not whole_rows:
                for i in range(out.shape[2]):
                    row = places[o, n, i]
                    out[o, n, i] = table[o, row, i] if row >= 0 else np.uint8(0)
            elif places[0, n, 0] >= 0:
                source = table[o, places[0, n, 0]]
                for i in range(out.shape[2]):
                    out[o, n, i] = source[i]
            else:
                for i in range(out.shape[2]):
                    out[o, n, i] = 0


@kernel
def _scatter(
    loop: Array,
    table: Array,
    rows: int,
    places: Array,
    values: Array,
    outer: int,
    n: int,
    inner: int,
) -> None:
    whole_rows = places.size == n
    length = max(inner, 1) if whole_rows else 1
    for line in range(outer * n):
        for i in range(0, inner, length):
            row = places[line % n if whole_rows else line * inner + i]
            if row >= 0:
                target = at(table, ((line // n * rows + row) * inner + i) * loop[1])
                source = at(values, (line * inner + i) * loop[2])
                stretches.run(loop, length, target, source, source, target)


@helper
def _precedes(line: Array, i: int, j: int, descending: bool) -> bool:
    """Whether element i is ranked before j. NaN is the largest, and ties keep their order."""
    a, b = line[i], line[j]
    if a == b or (a != a and b != b):
        return i < j
    return bool((a > b or a != a) == descending)


@helper
def _sift(line: Array, heap: Array, size: int, parent: int, descending: bool) -> None:
    """Mend a heap of indices whose root is the one that is ranked last."""
    while 2 * parent + 1 < size:
        child = 2 * parent + 1
        if child + 1 < size and _precedes(line, heap[child], heap[child + 1], descending):
            child += 1
        if _precedes(line, heap[child], heap[parent], descending):
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@kernel
def rank(x: Array, values: Array, indices: Array, descending: bool) -> None:
    """The first k elements of x (outer, n, inner) in sorted order, and where they were."""
    k = indices.shape[1]
    for o in range(x.shape[0]):
        for i in range(x.shape[2]):
            line, heap = x[o, :, i], indices[o, :, i]
            for j in range(k):
                heap[j] = j
            for j in range(k // 2 - 1, -1, -1):
                _sift(line, heap, k, j, descending)
            for j in range(k, line.size):
                if _precedes(line, j, heap[0], descending):
                    heap[0] = j
                    _sift(line, heap, k, np.int64(0), descending)
            for j in range(k - 1, -1, -1):
                heap[0], heap[j] = heap[j], heap[0]
                values[o, j, i] = line[heap[j]]
                _sift(line, heap, j, np.int64(0), descending)


@kernel
def progression(start: Any, step: Any, first: int, out: Array) -> None:
    """The terms of an arithmetic progression, from term `first` on."""
    for i in range(out.size):
        out[i] = start + (first + i) * step
