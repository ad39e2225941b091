"""Max and average pooling over NCHW shards, and their gradients.

`rows` and `columns` are (kernel, stride, first, origin, size): output i covers the global
positions from `first + i * stride`; the unpooled shard starts at `origin`, of `size` in all.
"""

from __future__ import annotations

from simparallel.kernels.jit import Array, helper, kernel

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
    for n in range(y.shape[0]):
        for c in range(y.shape[1]):
            plane = x[n, c]
            for i in range(y.shape[2]):
                top, bottom, _ = _window(rows, i, x.shape[2])
                for j in range(y.shape[3]):
                    left, right, _ = _window(columns, j, x.shape[3])
                    best, at_h, at_w = plane[top, left], top, left
                    for h in range(top, bottom):
                        for w in range(left, right):
                            value = plane[h, w]
                            if best == best and not value <= best:
                                best, at_h, at_w = value, h, w
                    y[n, c, i, j] = best
                    argmax[n, c, i, j] = (at_h + rows[3]) * columns[4] + at_w + columns[3]


@kernel
def maximum_gradient(dy: Array, argmax: Array, dx: Array, top: int, left: int, width: int) -> None:
    """Add each dy to the element that won, if this shard, at (top, left), holds it."""
    for n in range(dx.shape[0]):
        for c in range(dx.shape[1]):
            plane = dx[n, c]
            for h in range(dx.shape[2]):
                for w in range(dx.shape[3]):
                    plane[h, w] = 0
            for i in range(dy.shape[2]):
                for j in range(dy.shape[3]):
                    h, w = argmax[n, c, i, j] // width - top, argmax[n, c, i, j] % width - left
                    if 0 <= h < dx.shape[2] and 0 <= w < dx.shape[3]:
                        plane[h, w] += dy[n, c, i, j]


@kernel
def average(x: Array, y: Array, rows: Sweep, columns: Sweep) -> None:
    for n in range(y.shape[0]):
        for c in range(y.shape[1]):
            for i in range(y.shape[2]):
                top, bottom, tall = _window(rows, i, x.shape[2])
                for j in range(y.shape[3]):
                    left, right, wide = _window(columns, j, x.shape[3])
                    total = 0.0
                    for h in range(top, bottom):
                        for w in range(left, right):
                            total += x[n, c, h, w]
                    y[n, c, i, j] = total / (tall * wide)


@kernel
def average_gradient(dy: Array, dx: Array, rows: Sweep, columns: Sweep) -> None:
    for n in range(dx.shape[0]):
        for c in range(dx.shape[1]):
            for h in range(dx.shape[2]):
                for w in range(dx.shape[3]):
                    dx[n, c, h, w] = 0
            for i in range(dy.shape[2]):
                top, bottom, tall = _window(rows, i, dx.shape[2])
                for j in range(dy.shape[3]):
                    left, right, wide = _window(columns, j, dx.shape[3])
                    share = dy[n, c, i, j] / (tall * wide)
                    for h in range(top, bottom):
                        for w in range(left, right):
                            dx[n, c, h, w] += share
