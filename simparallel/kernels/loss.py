"""One-hot encoding and softmax cross-entropy."""

from __future__ import annotations

import math

import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import at, kernel
from simparallel.kernels.softmax import peak_of
from simparallel.kernels.vectorised import exp


def one_hot(indices: Array, on: Array, off: Array, out: Array, first: int) -> None:
    """indices (outer, inner) to out (outer, depth, inner), whose first class is `first`."""
    out[...] = off
    levels = indices.astype(np.int64) - first
    outer, inner = np.nonzero((levels >= 0) & (levels < out.shape[1]))
    out[outer, levels[outer, inner], inner] = on


@kernel
def softmax_cross_entropy(logits: Array, labels: Array, loss: Array, gradient: Array) -> None:
    rows, n = logits.shape
    for row in range(rows):
        z, target, out = at(logits, row * n), at(labels, row * n), at(gradient, row * n)
        peak, total = logits.dtype.type(peak_of(z, n, 1)), 0.0
        for i in range(n):
            power = exp(z[i] - peak)
            out[i] = power
            total += power
        logarithm, error = math.log(total), 0.0
        for i in range(n):
            error += target[i] * (logarithm - (z[i] - peak)) if target[i] != 0 else 0.0
            out[i] = out[i] / total - target[i]
        loss[row] = error
