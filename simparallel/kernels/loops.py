"""Element-wise maps and reductions over any number of dimensions, with broadcasting.

A *walk* is a table with one column per merged dimension, innermost first. Row 0 holds the sizes,
and each further row one operand's strides, which are 0 where that operand is broadcast. Its last
column holds the elements of one shard: of the whole walk, and of each operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from simparallel.host.types import Array, Shape
from simparallel.kernels import vectorised  # noqa: F401  (scalars may call its functions)
from simparallel.kernels.jit import ALONE, at, helper, specialise

SCALAR: Any = None  # bound by `specialise`


def apply(scalar: Callable[..., Any], *operands: Array) -> None:
    """out = scalar(*inputs), where `operands` are one to three inputs and then out."""
    _apply(scalar, ALONE, operands, 0)


def apply_in_turn(scalar: Callable[..., Any], picks: Array, *stacks: Array) -> None:
    _apply(scalar, picks, stacks, 1)


def _apply(
    scalar: Callable[..., Any], picks: Array, operands: tuple[Array, ...], stacked: int
) -> None:
    shapes, flats = [], []
    for operand in operands:
        shapes.append(operand.shape[stacked:])
        flats.append(operand.ravel())
    _compiled(_MAPS[len(operands)], scalar)(_walk(shapes.pop(), *shapes), picks, *flats)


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
        _compiled(_fold, scalar)(_walk(x.shape[1:], kept), picks, x.ravel(), out.ravel())


@cache
def _compiled(template: Callable[..., Any], scalar: Callable[..., Any]) -> Any:
    return specialise(template, scalar, reorder=template is _fold)


@lru_cache(maxsize=4096)
def _walk(full: Shape, *shapes: Shape) -> Array:
    counts = [math.prod(full), *map(math.prod, shapes)]
    if {counts[0], 1}.issuperset(counts):
        return _one_run(*counts)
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
    return np.array(list(zip(*columns, counts)), np.int64)


@lru_cache(maxsize=1024)
def _one_run(size: int, *counts: int) -> Array:
    """The walk of operands that have all elements, or just one."""
    table = [size, size]
    for count in counts:
        table += int(count == size), count
    return np.array(table, np.int64).reshape(-1, 2)


@helper
def _within(walk: Array, operand: int, row: int) -> tuple[int, int]:
    """For one run of the innermost dimension: the turn, and where in an operand's shard it lies."""
    offset = 0
    for dim in range(1, walk.shape[1] - 1):
        offset += row % walk[0, dim] * walk[operand, dim]
        row //= walk[0, dim]
    return row, offset


@helper
def _start(walk: Array, picks: Array, operand: int, row: int) -> int:
    turn, offset = _within(walk, operand, row)
    start: int = picks[turn, operand - 1] * walk[operand, -1] + offset
    return start


def _from(data: Array, offset: int) -> Array:
    return data[offset:]


@overload(_from, strict=False, jit_options={"no_cfunc_wrapper": True, "_nrt": True})
def _from_compiled(data: Any, offset: Any) -> Callable[..., Any]:
    """A pointer compiles faster than a slice, which needs `_nrt`, but booleans have none."""
    return _from if data.dtype == types.boolean else lambda data, offset: at(data, offset)


def _map1(walk: Array, picks: Array, a: Array, out: Array) -> None:
    n = walk[0, 0]
    for row in range(out.size // max(n, 1)):
        x, y = _from(a, _start(walk, picks, 1, row)), _from(out, row * n)
        if walk[1, 0]:
            for i in range(n):
                y[i] = SCALAR(x[i])
        else:
            value = SCALAR(x[0])
            for i in range(n):
                y[i] = value


def _map2(walk: Array, picks: Array, a: Array, b: Array, out: Array) -> None:
    n = walk[0, 0]
    for row in range(out.size // max(n, 1)):
        p, q, y = (
            _from(a, _start(walk, picks, 1, row)),
            _from(b, _start(walk, picks, 2, row)),
            _from(out, row * n),
        )
        if walk[1, 0] and walk[2, 0]:
            for i in range(n):
                y[i] = SCALAR(p[i], q[i])
        elif walk[1, 0]:
            right = q[0]
            for i in range(n):
                y[i] = SCALAR(p[i], right)
        else:
            left = p[0]
            for i in range(n):
                y[i] = SCALAR(left, q[i])


def _map3(walk: Array, picks: Array, a: Array, b: Array, c: Array, out: Array) -> None:
    n, dp, dq, dr = walk[0, 0], walk[1, 0], walk[2, 0], walk[3, 0]
    for row in range(out.size // max(n, 1)):
        p, q = _from(a, _start(walk, picks, 1, row)), _from(b, _start(walk, picks, 2, row))
        r, y = _from(c, _start(walk, picks, 3, row)), _from(out, row * n)
        if dp and dq and not dr:
            last = r[0]
            for i in range(n):
                y[i] = SCALAR(p[i], q[i], last)
        else:
            for i in range(n):
                y[i] = SCALAR(p[i * dp], q[i * dq], r[i * dr])


def _fold(walk: Array, picks: Array, a: Array, out: Array) -> None:
    """`out` holds the identity of SCALAR."""
    n, start = walk[0, 0], out[0]
    for row in range(len(picks) * walk[0, -1] // max(n, 1)):
        turn, offset = _within(walk, 1, row)
        x = _from(a, (picks[turn, 0] - turn) * walk[0, -1] + row * n)
        y = _from(out, turn * walk[1, -1] + offset)
        if walk[1, 0]:
            for i in range(n):
                y[i] = SCALAR(y[i], x[i])
        else:
            # Four chains, which the processor runs side by side.
            p = q = r = s = start
            for i in range(0, n - 3, 4):
                p, q = SCALAR(p, x[i]), SCALAR(q, x[i + 1])
                r, s = SCALAR(r, x[i + 2]), SCALAR(s, x[i + 3])
            for i in range(n - n % 4, n):
                p = SCALAR(p, x[i])
            y[0] = SCALAR(SCALAR(y[0], SCALAR(p, q)), SCALAR(r, s))


_MAPS: dict[int, Callable[..., None]] = {2: _map1, 3: _map2, 4: _map3}
