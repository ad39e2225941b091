"""Optimizer updates, on flat shards."""

from __future__ import annotations

from simparallel.host.types import Array
from simparallel.kernels.jit import at, kernel


@kernel
def momentum_in_turn(
    picks: Array,
    weights: Array,
    velocities: Array,
    rates: Array,
    gradients: Array,
    momenta: Array,
    new_weights: Array,
    new_velocities: Array,
    gradient_scale: float,
    weight_decay: float,
    nesterov: bool,
) -> None:
    real, size = weights.dtype.type, new_weights.size // len(picks)
    scale, decay = real(gradient_scale), real(weight_decay)
    for turn in range(len(picks)):
        weight, velocity = at(weights, picks[turn, 0] * size), at(velocities, picks[turn, 1] * size)
        gradient = at(gradients, picks[turn, 3] * size)
        rate, keep = real(rates[picks[turn, 2]]), real(momenta[picks[turn, 4]])
        new_weight, new_velocity = at(new_weights, turn * size), at(new_velocities, turn * size)
        for i in range(size):
            step = gradient[i] * scale
            if decay:
                step += decay * weight[i]
            moving = keep * velocity[i] + step
            new_velocity[i] = moving
            new_weight[i] = weight[i] - rate * (step + keep * moving if nesterov else moving)
