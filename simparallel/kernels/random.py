"""Counter-based random numbers: element i of a tensor is SplitMix64's i-th number after a key.

`parts` make the key. `shape` is the tensor's global shape, and `offset` where the shard begins.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from simparallel.host.types import Array, Shape
from simparallel.kernels.jit import helper, kernel

Parts = tuple[int, int, int]

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_LEVELS = 1 << 24


def uniform(out: Array, parts: Parts, shape: Shape, offset: Shape) -> None:
    """Multiples of 2**-24 in [0, 1)."""
    if out.size:
        _uniform(parts, _box(out.shape, shape, offset), out.ravel())


def below(probability: float, out: Array, parts: Parts, shape: Shape, offset: Shape) -> None:
    """Whether each of `uniform`'s numbers is below `probability`."""
    if not 0 < probability <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {probability}.")
    if out.size:
        _below(parts, _box(out.shape, shape, offset), math.ceil(probability * _LEVELS), out.ravel())


@lru_cache(maxsize=4096)
def _box(local: Shape, shape: Shape, offset: Shape) -> Array:
    """Rows of (local size, offset, global stride), innermost first. Unsplit dimensions merge."""
    rows, stride = [[1, 0, 1]], 1
    for held, size, start in zip(local[::-1], shape[::-1], offset[::-1]):
        if len(rows) == 1 and rows[0][0] == stride:
            rows[0] = [held * stride, start * stride, 1]
        else:
            rows.append([held, start, stride])
        stride *= size
    return np.array(rows, np.int64)


@helper
def _mixed(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@helper
def _row_state(parts: Parts, box: Array, row: int) -> np.uint64:
    key, first = np.uint64(0), box[0, 1]
    for part in parts:
        key = _mixed(key + _GAMMA + np.uint64(part))
    for dim in range(1, len(box)):
        first += (row % box[dim, 0] + box[dim, 1]) * box[dim, 2]
        row //= box[dim, 0]
    return key + _GAMMA * np.uint64(first)


@helper
def _level(state: np.uint64, i: int) -> np.int64:
    return np.int64(_mixed(state + _GAMMA * np.uint64(i)) >> np.uint64(40))


@kernel
def _uniform(parts: Parts, box: Array, out: Array) -> None:
    n = box[0, 0]
    for row in range(out.size // n):
        state, line = _row_state(parts, box, row), out[row * n :]
        for i in range(n):
            line[i] = _level(state, i) / _LEVELS


@kernel
def _below(parts: Parts, box: Array, threshold: int, out: Array) -> None:
    n = box[0, 0]
    for row in range(out.size // n):
        state, line = _row_state(parts, box, row), out[row * n :]
        for i in range(n):
            line[i] = _level(state, i) < threshold
