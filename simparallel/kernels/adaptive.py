"""What adaptive optimizers and clipping compute, on flat shards."""

from __future__ import annotations

import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import kernel


@kernel
def adam_direction(
    weight: Array,
    mean: Array,
    square: Array,
    gradient: Array,
    direction: Array,
    new_mean: Array,
    new_square: Array,
    numbers: Array,
    nesterov: bool,
) -> None:
    """`numbers` is beta1, 1 - beta1, beta2, 1 - beta2, eps, the two corrections and the decay."""
    keep1, take1, keep2, take2 = numbers[0], numbers[1], numbers[2], numbers[3]
    eps, first, second, decay = numbers[4], numbers[5], numbers[6], numbers[7]
    for i in range(weight.size):
        g = gradient[i]
        m = new_mean[i] = keep1 * mean[i] + take1 * g
        v = new_square[i] = keep2 * square[i] + take2 * (g * g)
        if nesterov:
            m = keep1 * m + take1 * g
        direction[i] = first * m / (np.sqrt(second * v) + eps) + decay * weight[i]


@kernel
def square_sum(x: Array) -> float:
    total = 0.0
    for i in range(x.size):
        total += np.float64(x[i]) * x[i]
    return total
