"""The walks against NumPy, on runs around the length at which they are cut. Sums are exact."""

import numpy as np
import pytest

from simparallel.host.buffers import frozen
from simparallel.kernels import loops
from simparallel.operators.logic import Select
from simparallel.operators.reduce import larger, plus

LENGTHS = [1, 2, 7, 255, 256, 257, 515]
DTYPES = [np.int8, np.int16, np.float32, np.float64]


def drawn(shape, dtype):
    return frozen(np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", LENGTHS)
def test_any_input_may_be_broadcast_along_a_run_of_any_length(length, dtype):
    forms = [(3, length), (3, 1), (length,), (1,)]
    for first, second, third in np.ndindex(4, 4, 4):
        condition = drawn(forms[first], np.int8) > 0
        a, b = drawn(forms[second], dtype), -drawn(forms[third], dtype)
        out = np.full((3, length), 99, dtype)
        loops.apply(Select.scalar, condition, a, b, out)
        np.testing.assert_array_equal(out, np.broadcast_to(np.where(condition, a, b), out.shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", LENGTHS)
def test_a_reduction_meets_each_element_once(length, dtype):
    x = drawn((3, 2, length), dtype)
    for axes in [(2,), (0,), (0, 2), (0, 1, 2)]:
        expected = x.sum(axes, dtype, keepdims=True)
        out = np.empty_like(expected)
        loops.reduce(plus, x, out, out.shape, 0)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("special", [np.nan, 99])
@pytest.mark.parametrize("length", LENGTHS)
def test_a_maximum_finds_its_element_wherever_that_lies(length, special):
    x, out = np.where(np.eye(length), special, drawn((length, length), float)), np.empty(length)
    loops.reduce(larger, x, out, (length, 1), -np.inf)
    np.testing.assert_array_equal(out, np.full(length, special))


def test_the_output_may_be_an_input():
    total, term = np.arange(1000.0), np.ones(1000)
    loops.apply(plus, total, term, total)
    np.testing.assert_array_equal(total, np.arange(1, 1001))
