"""Element-wise maps and reductions over any number of dimensions, with broadcasting.

A *walk* is a table with one column per merged dimension, innermost first. Row 0 holds the sizes,
and each further row one operand's strides, which are 0 where that operand is broadcast. Its last
column holds the elements of one shard: of the whole walk, and of each operand.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np

from simparallel.host.types import Array, Shape
from simparallel.kernels import stretches
from simparallel.kernels.jit import ALONE, at, compile_once, helper, kernel

_BYTE = np.dtype(np.uint8)
# A broadcast element is repeated so many times, and a reduction keeps so many running totals.
_LANES = 256


class _Spare(threading.local):
    """Room for `_LANES` elements of each input."""

    def __init__(self) -> None:
        self.words = np.empty(3 * _LANES, np.uint64)
        self.bytes = self.words.view(_BYTE)


_spare = _Spare()


def apply(scalar: Callable[..., Any], *operands: Array) -> None:
    """out = scalar(*inputs), where `operands` are one to three inputs and then out."""
    _apply(scalar, ALONE, operands, 0)


def apply_in_turn(scalar: Callable[..., Any], picks: Array, *stacks: Array) -> None:
    _apply(scalar, picks, stacks, 1)


def _apply(
    scalar: Callable[..., Any], picks: Array, operands: tuple[Array, ...], stacked: int
) -> None:
    dtypes, shapes, flats = [], [], []
    for operand in operands:
        dtypes.append(operand.dtype)
        shapes.append(operand.shape[stacked:])
        flats.append(operand.ravel().view(_BYTE))
    loop, walk, out = stretches.loop(scalar, *dtypes), _walk(shapes.pop(), *shapes), flats.pop()
    a, b, c = (flats * 3)[:3]  # an input that the scalar lacks is not read
    _map(loop, walk, picks, a, b, c, out, _spare.bytes, _spare.words)


def reduce(
    scalar: Callable[..., Any], x: Array, out: Array, kept: Shape, start: Any, scale: float = 1
) -> None:
    """Fold x into `out` with `scalar`, then scale it. `kept` is x's shape with 1 where it folds."""
    reduce_in_turn(scalar, ALONE, x[None], out, kept, start)
    if scale != 1:
        out *= scale


def reduce_in_turn(
    scalar: Callable[..., Any], picks: Array, x: Array, out: Array, kept: Shape, start: Any
) -> None:
    out.fill(start)
    if x.size:
        loop = stretches.loop(scalar, out.dtype, out.dtype, out.dtype)
        terms, totals = x.astype(out.dtype, copy=False).ravel().view(_BYTE), out.ravel().view(_BYTE)
        _fold(loop, _walk(x.shape[1:], kept), picks, terms, totals, _spare.bytes)


@lru_cache(maxsize=4096)
def _walk(full: Shape, *shapes: Shape) -> Array:
    counts = [math.prod(full), *map(math.prod, shapes)]
    columns: list[list[int]] = []
    strides = [1] * len(shapes)
    pattern = None
    for back, size in enumerate(reversed(full), 1):
        if size == 1:
            continue
        moves = [len(shape) >= back and shape[-back] != 1 for shape in shapes]
        if moves == pattern:
            columns[-1][0] *= size
        else:
            columns.append([size, *[stride * move for stride, move in zip(strides, moves)]])
        strides = [stride * size if move else stride for stride, move in zip(strides, moves)]
        pattern = moves
    lone = [[1] * len(counts)]  # the walk of a single element
    return np.array(list(zip(*(columns or lone), counts)), np.int64)


@helper
def _within(walk: Array, operand: int, row: int) -> tuple[int, int]:
    """For one run of the innermost dimension: the turn, and where in an operand's shard it lies."""
    offset = 0
    for dim in range(1, walk.shape[1] - 1):
        offset += row % walk[0, dim] * walk[operand, dim]
        row //= walk[0, dim]
    return row, offset


@helper
def _source(
    loop: Array,
    walk: Array,
    picks: Array,
    operand: int,
    row: int,
    data: Array,
    spare: Array,
    words: Array,
) -> tuple[Array, int]:
    """Where an input's run lies, and its bytes per step. One that is broadcast is repeated."""
    size, room = loop[operand], (operand - 1) * _LANES
    if not size:
        return at(data, 0), 0
    turn, offset = _within(walk, operand, row)
    source = at(data, (picks[turn, operand - 1] * walk[operand, -1] + offset) * size)
    if walk[operand, 0]:
        return source, size
    word = np.uint64(0)
    for byte in range(8):
        word |= np.uint64(source[byte & (size - 1)]) << np.uint64(8 * byte)
    repeated = at(words, room)
    for i in range((min(walk[0, 0], _LANES) * size + 7) // 8):
        repeated[i] = word
    return at(spare, 8 * room), 0


@kernel
def _map(
    loop: Array,
    walk: Array,
    picks: Array,
    a: Array,
    b: Array,
    c: Array,
    out: Array,
    spare: Array,
    words: Array,
) -> None:
    """`spare` and `words` are the same memory."""
    n, size = walk[0, 0], loop[4]
    for row in range(out.size // max(n * size, 1)):
        p, dp = _source(loop, walk, picks, 1, row, a, spare, words)
        q, dq = _source(loop, walk, picks, 2, row, b, spare, words)
        r, dr = _source(loop, walk, picks, 3, row, c, spare, words)
        most = n if dp + dq + dr == loop[1] + loop[2] + loop[3] else _LANES
        for i in range(0, n, most):
            inputs, y = (at(p, i * dp), at(q, i * dq), at(r, i * dr)), at(out, (row * n + i) * size)
            stretches.run(loop, min(most, n - i), *inputs, y)


@kernel
def _fold(loop: Array, walk: Array, picks: Array, a: Array, out: Array, spare: Array) -> None:
    """`out` holds the identity of the loop's scalar."""
    n, size, totals = walk[0, 0], loop[4], at(spare, 0)
    for row in range(len(picks) * walk[0, -1] // n):
        turn, offset = _within(walk, 1, row)
        x = at(a, ((picks[turn, 0] - turn) * walk[0, -1] + row * n) * size)
        y = at(out, (turn * walk[1, -1] + offset) * size)
        if walk[1, 0]:
            stretches.run(loop, n, y, x, x, y)
            continue
        width = min(n, _LANES)
        for byte in range(width * size):
            totals[byte] = x[byte]
        for i in range(width, n, width):
            stretches.run(loop, min(width, n - i), totals, at(x, i * size), x, totals)
        while width > 1:
            half = width // 2
            width -= half
            stretches.run(loop, half, totals, at(totals, width * size), x, totals)
        stretches.run(loop, 1, y, totals, x, y)


_LOOP, _TABLE, _WRITTEN = numba.int64[::1], numba.int64[:, ::1], numba.uint8[::1]
_READ = _WRITTEN.copy(readonly=True)
compile_once(_map, _LOOP, _TABLE, _TABLE, _READ, _READ, _READ, _WRITTEN, _READ, numba.uint64[::1])
compile_once(_fold, _LOOP, _TABLE, _TABLE, _READ, _WRITTEN, _WRITTEN)
