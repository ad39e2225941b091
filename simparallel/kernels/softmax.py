"""Softmax and its gradient, along the middle dimension of (outer, axis, inner)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import at, helper, kernel
from simparallel.kernels.vectorised import exp


@helper
def _ranked(bits: int) -> int:
    """A float64's bits as an integer that is ordered as the float is, and back."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@helper
def peak_of(x: Array, n: int, step: int) -> Any:
    """The largest of n > 0 elements, as a float64. It may pass over a NaN, which `exp` will meet.

    LLVM vectorises a maximum of integers, but not one of floats.
    """
    best = -(2**63)
    for i in range(n):
        rank = _ranked(np.float64(x[i * step]).view(np.int64))
        best = rank if rank > best else best
    return np.int64(_ranked(best)).view(np.float64)


@kernel
def softmax(x: Array, out: Array, log: bool) -> None:
    outer, n, step = x.shape
    for line in range(outer * step):
        first = line // step * n * step + line % step
        z, y = at(x, first), at(out, first)
        peak, total = x.dtype.type(peak_of(z, n, step)), 0.0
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
            scale = x.dtype.type(1 / total)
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
