"""Softmax and its gradient, along the middle dimension of (outer, axis, inner)."""

from __future__ import annotations

import math

from simparallel.kernels.jit import Array, helper, kernel


@helper
def _line(x: Array, out: Array, n: int, step: int, log: bool) -> None:
    peak, total = x[0], 0.0
    for i in range(n):
        peak = x[i * step] if x[i * step] > peak else peak
    for i in range(n):
        power = math.exp(x[i * step] - peak)
        out[i * step] = power
        total += power
    if log:
        # Stored first, or the two subtractions could be reordered and the smaller term lost.
        for i in range(n):
            out[i * step] = x[i * step] - peak
        logarithm = math.log(total)
        for i in range(n):
            out[i * step] -= logarithm
    else:
        scale = 1 / total
        for i in range(n):
            out[i * step] *= scale


@helper
def _line_gradient(y: Array, dy: Array, dx: Array, n: int, step: int, log: bool) -> None:
    total = 0.0
    if log:
        for i in range(n):
            total += dy[i * step]
        for i in range(n):
            dx[i * step] = dy[i * step] - math.exp(y[i * step]) * total
    else:
        for i in range(n):
            total += y[i * step] * dy[i * step]
        for i in range(n):
            dx[i * step] = y[i * step] * (dy[i * step] - total)


@kernel
def softmax(x: Array, out: Array, log: bool) -> None:
    outer, n, inner = x.shape
    source, target = x.ravel(), out.ravel()
    for line in range(outer * inner):
        at = line // inner * n * inner + line % inner
        _line(source[at:], target[at:], n, inner, log)


@kernel
def gradient(y: Array, dy: Array, dx: Array, log: bool) -> None:
    outer, n, inner = y.shape
    result, upstream, target = y.ravel(), dy.ravel(), dx.ravel()
    for line in range(outer * inner):
        at = line // inner * n * inner + line % inner
        _line_gradient(result[at:], upstream[at:], target[at:], n, inner, log)
