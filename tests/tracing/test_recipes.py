"""Initializers, against the variances of their definitions."""

import numpy as np
import pytest

from simparallel.tracing.recipes import HeNormal, HeUniform, XavierUniform

# A filter with 3 x 5 taps, from 20 channels to 60.
SHAPE, FAN_IN, FAN_OUT = (60, 20, 3, 5), 300, 900


@pytest.mark.parametrize(
    ("init", "variance"),
    [
        (XavierUniform(2), 4 * 2 / (FAN_IN + FAN_OUT)),
        (HeNormal(), 2 / FAN_IN),
        (HeNormal(mode="fan_out"), 2 / FAN_OUT),
        (HeUniform(0.5, "fan_out"), 2 / 1.25 / FAN_OUT),
    ],
)
def test_both_fans_of_a_filter_count_its_taps(init, variance):
    assert init.draw(np.random.default_rng(0), SHAPE).var() == pytest.approx(variance, rel=0.05)
