"""Finite differences judge a gradient at any scale, or say that they cannot."""

from contextlib import nullcontext

import numpy as np
import pytest

import simparallel as sp
from simparallel.testing.cases import check_derivatives
from simparallel.testing.custom import fuzz_operator

FUNCTIONS = {
    "reciprocal": (np.reciprocal, lambda x: -1 / x**2),
    "log": (np.log, np.reciprocal),
    "tiny": (lambda x: 1e-12 * x * x, lambda x: 2e-12 * x),
}
pytestmark = pytest.mark.usefixtures("forget_definitions")


def fuzz(rule, function, gradient, *domains):
    probe = sp.define_operator("Probe", rule, function, gradient=gradient, domains=domains)
    return fuzz_operator(probe, 8)


@pytest.mark.parametrize("low", [1, 1e3, 3e4, 1e6, 1e10])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_slope_is_judged_however_small_it_is_beside_its_input(name, low):
    function, slope = FUNCTIONS[name]
    fuzz("ab->ab", function, lambda x, y, dy: dy * slope(x), (low, 2 * low))
    with pytest.raises(sp.Mismatch, match="not the derivative"):
        fuzz("ab->ab", function, lambda x, y, dy: dy * slope(x) * 1.01, (low, 2 * low))


@pytest.mark.parametrize("other", [None, (11, 20)])
@pytest.mark.parametrize("low", [3e4, 1e7, 1e9])
def test_the_missing_gradient_of_a_large_input_shows_beside_another(low, other):
    with pytest.raises(sp.Mismatch, match="not the derivative"):
        fuzz("ab,b->ab", np.divide, lambda x, s, y, dy: (dy / s, None), other, (low, 2 * low))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_gradient_that_is_lost_beside_another_is_not_confirmed_with_it(sign):
    def function(x, s):
        return x * (1 - np.exp(-s))

    def gradient(x, s, y, dy):
        return dy * (1 - np.exp(-s)), sign * (dy * x * np.exp(-s)).sum(0)

    with pytest.raises(sp.Inconclusive, match="Give it domains="):
        fuzz("ab,b->ab", function, gradient, None, (25, 30))
    with pytest.raises(sp.Mismatch) if sign < 0 else nullcontext():
        fuzz("ab,b->ab", function, gradient, None, (8, 10))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_smooth_function_has_a_finite_gradient(value):
    with pytest.raises(sp.Mismatch, match="not the derivative"):
        fuzz("ab->ab", np.sin, lambda x, y, dy: dy * np.where(x < 1, np.cos(x), value))


def test_a_flat_function_is_confirmed():
    x = np.random.default_rng(0).normal(size=4) * 1e4
    assert check_derivatives(sp.check(lambda x, y: sp.ops.Floor()(x) + y, x, x / 1e4, devices=1))


def test_a_function_that_bends_often_is_confirmed_far_from_zero():
    assert fuzz("ab->ab", np.sin, lambda x, y, dy: dy * np.cos(x), (3e4, 6e4))


def test_stairs_far_from_zero_are_not_taken_for_a_slope():
    assert fuzz("ab->ab", lambda x: x + np.round(x, 3), lambda x, y, dy: dy, (1e5, 2e5))


@pytest.mark.parametrize("factor", [1, -1])
def test_a_slope_that_is_lost_in_rounding_is_inconclusive(factor):
    with pytest.raises(sp.Inconclusive, match="in none of 8 cases"):
        fuzz("ab->ab", lambda x: x + 1e12, lambda x, y, dy: factor * dy)
