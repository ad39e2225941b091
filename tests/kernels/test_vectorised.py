"""The kernels' own exp and tanh, against extended precision over their whole range."""

import decimal

import numpy as np
import pytest

from simparallel import ops

RNG = np.random.default_rng(0)
SMALL = RNG.choice([-1, 1], 500) * 10 ** RNG.uniform(-20, 0, 500)


def tanh(x):
    grown = (2 * x).exp()
    return (grown - 1) / (grown + 1)


@pytest.mark.parametrize(
    ("op", "exact", "low", "high", "ulps"),
    [(ops.Exp, decimal.Decimal.exp, -750, 709.78, 1), (ops.Tanh, tanh, -25, 25, 3)],
)
def test_the_error_is_within_its_ulps(op, exact, low, high, ulps):
    x = np.concatenate([RNG.uniform(low, high, 2000), RNG.uniform(-1, 1, 2000), SMALL, [low, high]])
    with decimal.localcontext(decimal.Context(prec=60)):
        expected = np.array([float(exact(decimal.Decimal(item))) for item in x])
    assert (np.abs(op()(x).asnumpy() - expected) <= ulps * np.spacing(np.abs(expected))).all()


def test_exp_of_float32_is_within_an_ulp_over_its_whole_range():
    x = np.concatenate([np.linspace(-105, 88.72, 400_001), SMALL]).astype(np.float32)
    expected = np.exp(x.astype(float))
    found = ops.Exp()(x).asnumpy()
    assert found.dtype == np.float32
    assert (np.abs(found - expected) <= np.spacing(expected.astype(np.float32))).all()


@pytest.mark.parametrize(
    ("dtype", "large", "huge"), [(np.float64, 709.79, 1e300), (np.float32, 88.73, 1e38)]
)
def test_the_ends_of_the_range(dtype, large, huge):
    x = np.array([-np.inf, -huge, -0.0, large, huge, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(ops.Exp()(x).asnumpy(), [0, 0, 1, *[np.inf] * 3, np.nan])
    np.testing.assert_array_equal(ops.Tanh()(x).asnumpy(), [-1, -1, 0, 1, 1, 1, np.nan])
