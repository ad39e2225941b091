"""One-hot encoding and softmax cross-entropy."""

from __future__ import annotations

import math

from simparallel.host.types import Array
from simparallel.kernels.jit import kernel
from simparallel.kernels.softmax import peak_of
from simparallel.kernels.vectorised import exp


@kernel
def one_hot(indices: Array, on: Array, off: Array, out: Array, first: int) -> None:
    """indices (outer, inner) to out (outer, depth, inner), whose first class is `first`."""
    for i in range(out.shape[0]):
        for level in range(out.shape[1]):
            for j in range(out.shape[2]):
                out[i, level, j] = on[0] if indices[i, j] == first + level else off[0]


@kernel
def softmax_cross_entropy(logits: Array, labels: Array, loss: Array, gradient: Array) -> None:
    for row in range(logits.shape[0]):
        z, target, out = logits[row], labels[row], gradient[row]
        peak, total = peak_of(z, z.size, 1), 0.0
        for i in range(z.size):
            power = exp(z[i] - peak)
            out[i] = power
            total += power
        logarithm, error = math.log(total), 0.0
        for i in range(z.size):
            error += target[i] * (logarithm - (z[i] - peak)) if target[i] != 0 else 0.0
            out[i] = out[i] / total - target[i]
        loss[row] = error
