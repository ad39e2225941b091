"""Max and average pooling over NCHW shards, and their gradients.

`rows` and `columns` are (kernel, stride, first, origin, size): output i covers the global
positions from `first + i * stride`; the unpooled shard starts at `origin`, of `size` in all.
"""

from __future__ import annotations

import math

import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import at, helper, kernel

Sweep = tuple[int, int, int, int, int]


@helper
def _window(sweep: Sweep, index: int, held: int) -> tuple[int, int, int]:
    """A window's local range within a shard of length `held`, and its unpadded global length."""
    length, stride, first, origin, size = sweep
    start = first + index * stride
    low, high = max(start, 0), min(start + length, size)
    return max(low - origin, 0), min(high - origin, held), high - low


@kernel
def maximum(x: Array, y: Array, argmax: Array, rows: Sweep, columns: Sweep) -> None:
    """The first maximum wins, and so does the first NaN."""
    batch, channels, height, width = x.shape
    (tall, wide), (_, stride, first, origin, full) = y.shape[2:], columns
    for plane in range(batch * channels):
        for i in range(tall):
            top, bottom, _ = _window(rows, i, height)
            start = (plane * tall + i) * wide
            values, places = at(y, start), at(argmax, start)
            for j in range(wide):
                left, right, _ = _window(columns, j, width)
                held, winner = -math.inf, (top + rows[3]) * full + max(first + j * stride, 0)
                for h in range(top, bottom):
                    line = at(x, (plane * height + h) * width)
                    for w in range(left, right):
                        value = line[w]
                        wins = (held == held) & (not value <= held)
                        winner = (h + rows[3]) * full + origin + w if wins else winner
                        held = np.maximum(held, value)  # a choice by `wins` would be a branch
                values[j], places[j] = held, winner


@kernel
def maximum_gradient(dy: Array, argmax: Array, dx: Array, top: int, left: int, full: int) -> None:
    """Add each dy to the element that won, if this shard, at (top, left), holds it."""
    batch, channels, height, width = dx.shape
    count, area = dy.shape[2] * dy.shape[3], height * width
    for plane in range(batch * channels):
        target = at(dx, plane * area)
        upstream, places = at(dy, plane * count), at(argmax, plane * count)
        for i in range(area):
            target[i] = 0
        for i in range(count):
            place = places[i] - top * full
            if width < full:
                w = place % full - left
                place = place // full * width + w if 0 <= w < width else -1
            if 0 <= place < area:
                target[place] += upstream[i]


@kernel
def average(x: Array, y: Array, rows: Sweep, columns: Sweep) -> None:
    batch, channels, height, width = x.shape
    for plane in range(batch * channels):
        for i in range(y.shape[2]):
            top, bottom, tall = _window(rows, i, height)
            values = at(y, (plane * y.shape[2] + i) * y.shape[3])
            for j in range(y.shape[3]):
                left, right, wide = _window(columns, j, width)
                total = 0.0
                for h in range(top, bottom):
                    line = at(x, (plane * height + h) * width)
                    for w in range(left, right):
                        total += line[w]
                values[j] = total / (tall * wide)


@kernel
def average_gradient(dy: Array, dx: Array, rows: Sweep, columns: Sweep) -> None:
    batch, channels, height, width = dx.shape
    for plane in range(batch * channels):
        target = at(dx, plane * height * width)
        for i in range(height * width):
            target[i] = 0
        for i in range(dy.shape[2]):
            top, bottom, tall = _window(rows, i, height)
            upstream = at(dy, (plane * dy.shape[2] + i) * dy.shape[3])
            for j in range(dy.shape[3]):
                left, right, wide = _window(columns, j, width)
                share = upstream[j] / (tall * wide)
                for h in range(top, bottom):
                    for w in range(left, right):
                        target[h * width + w] += share
