"""Interpolation of NCHW images, and its transpose.

A stretch is (size, count, scale, shift, divisor, taps): output i lies at
`(i * scale + shift) / divisor` among `size` inputs. Offsets say where the shards begin.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from simparallel.host.types import Array, Shape
from simparallel.kernels.jit import kernel


def forward(x: Array, y: Array, rows: Shape, columns: Shape, at_x: Shape, at_y: Shape) -> None:
    _gather(x, y, *_tables(y, rows, columns, at_x, at_y))


def backward(dx: Array, dy: Array, rows: Shape, columns: Shape, at_x: Shape, at_y: Shape) -> None:
    dx.fill(0)
    _scatter(dx, dy, *_tables(dy, rows, columns, at_x, at_y))


def _tables(y: Array, rows: Shape, columns: Shape, at_x: Shape, at_y: Shape) -> tuple[Any, ...]:
    return *_taps(rows, at_x[2], at_y[2], y.shape[2]), *_taps(columns, at_x[3], at_y[3], y.shape[3])


@lru_cache(maxsize=1024)
def _taps(stretch: Shape, source: int, first: int, count: int) -> tuple[Array, Array]:
    """(output, tap) to a local input index, and to its weight."""
    size, _, scale, shift, divisor, taps = stretch
    indices, weights = np.empty((count, taps), np.int64), np.ones((count, taps))
    for i in range(count):
        index, part = divmod((first + i) * scale + shift, divisor)
        indices[i] = [min(max(index + tap, 0), size - 1) - source for tap in range(taps)]
        if taps == 2:
            weights[i] = (divisor - part) / divisor, part / divisor
    return indices, weights


@kernel
def _gather(x: Array, y: Array, rows: Array, high: Array, columns: Array, wide: Array) -> None:
    for image in range(y.shape[0] * y.shape[1]):
        source, target = x[divmod(image, y.shape[1])], y[divmod(image, y.shape[1])]
        for i in range(y.shape[2]):
            for j in range(y.shape[3]):
                total = 0.0
                for a in range(rows.shape[1]):
                    for b in range(columns.shape[1]):
                        total += source[rows[i, a], columns[j, b]] * high[i, a] * wide[j, b]
                target[i, j] = total


@kernel
def _scatter(x: Array, y: Array, rows: Array, high: Array, columns: Array, wide: Array) -> None:
    """Taps that fall outside this shard of x belong to another rank."""
    for image in range(y.shape[0] * y.shape[1]):
        target, source = x[divmod(image, y.shape[1])], y[divmod(image, y.shape[1])]
        for i in range(y.shape[2]):
            for j in range(y.shape[3]):
                for a in range(rows.shape[1]):
                    for b in range(columns.shape[1]):
                        h, w = rows[i, a], columns[j, b]
                        if 0 <= h < x.shape[2] and 0 <= w < x.shape[3]:
                            target[h, w] += source[i, j] * high[i, a] * wide[j, b]
