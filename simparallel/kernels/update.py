"""Optimizer updates, on flat shards."""

from __future__ import annotations

from simparallel.kernels.jit import Array, kernel


@kernel
def momentum(
    weight: Array,
    velocity: Array,
    gradient: Array,
    new_weight: Array,
    new_velocity: Array,
    numbers: tuple[float, float, float, float],
    nesterov: bool,
) -> None:
    """`numbers` is (learning rate, momentum, gradient scale, weight decay)."""
    real = weight.dtype.type
    rate, keep, scale, decay = (
        real(numbers[0]),
        real(numbers[1]),
        real(numbers[2]),
        real(numbers[3]),
    )
    for i in range(weight.size):
        step = gradient[i] * scale
        if decay:
            step += decay * weight[i]
        moving = keep * velocity[i] + step
        new_velocity[i] = moving
        new_weight[i] = weight[i] - rate * (step + keep * moving if nesterov else moving)
