"""Softmax and its gradient, along the middle dimension of (outer, axis, inner)."""

from __future__ import annotations

import math

from simparallel.host.types import Array
from simparallel.kernels.jit import at, helper, kernel
from simparallel.kernels.vectorised import exp


@helper
def peak_of(x: Array, n: int, step: int) -> float:
    """The largest of n > 0 elements, in four chains that the processor runs side by side."""
    a = b = c = d = x[0]
    for i in range(0, (n - 3) * step, 4 * step):
        a, b = max(a, x[i]), max(b, x[i + step])
        c, d = max(c, x[i + 2 * step]), max(d, x[i + 3 * step])
    for i in range(n - n % 4, n):
        a = max(a, x[i * step])
    return max(max(a, b), max(c, d))


@kernel
def softmax(x: Array, out: Array, log: bool) -> None:
    outer, n, step = x.shape
    for line in range(outer * step):
        first = line // step * n * step + line % step
        z, y = at(x, first), at(out, first)
        peak, total = peak_of(z, n, step), 0.0
        for i in range(n):
            power = exp(z[i * step] - peak)
            y[i * step] = power
            total += power
        if log:
            # Stored first, or the two subtractions could be reordered and the smaller term lost.
            for i in range(n):
                y[i * step] = z[i * step] - peak
            logarithm = math.log(total)
            for i in range(n):
                y[i * step] -= logarithm
        else:
            scale = 1 / total
            for i in range(n):
                y[i * step] *= scale


@kernel
def gradient(y: Array, dy: Array, dx: Array, log: bool) -> None:
    outer, n, step = y.shape
    for line in range(outer * step):
        first = line // step * n * step + line % step
        p, q, out, total = at(y, first), at(dy, first), at(dx, first), 0.0
        if log:
            for i in range(n):
                total += q[i * step]
            for i in range(n):
                out[i * step] = q[i * step] - exp(p[i * step]) * total
        else:
            for i in range(n):
                total += p[i * step] * q[i * step]
            for i in range(n):
                out[i * step] = p[i * step] * (q[i * step] - total)
