"""Sizes that BLAS's 32-bit integers cannot hold."""

import itertools

import numpy as np
import pytest

from simparallel.kernels.jit import ALONE
from simparallel.kernels.products import blas


@pytest.mark.parametrize("lead", [2**31, 2**32, 2**32 + 1])
@pytest.mark.parametrize("place", [6, 8, 11], ids=["a", "b", "c"])
def test_a_row_length_may_pass_32_bits(place, lead):
    # Each matrix has one row, so its row length takes no memory.
    form = [0, 1, 1, 1, 3, 0, 3, 0, 3, 1, 0, 1]
    form[place] = lead
    out = np.array([100.0])
    blas.products(ALONE, np.array([1.0, 2, 3]), np.array([4.0, 5, 6]), out, tuple(form))
    assert out.tolist() == [132]


@pytest.mark.parametrize("sizes", [(5, 2, 3), (2, 5, 3), (2, 3, 5)], ids=["m", "n", "k"])
def test_a_size_beyond_the_limit_never_reaches_blas(monkeypatch, sizes):
    monkeypatch.setattr(blas, "MOST", 4)
    monkeypatch.delattr(blas, "_by_blas")
    (m, n, k), rng = sizes, np.random.default_rng(0)
    for ta, tb, beta in itertools.product([False, True], [False, True], [0, 1]):
        a, b, c = rng.normal(size=(m, k)), rng.normal(size=(k, n)), rng.normal(size=(m, n))
        expected = a @ b + beta * c
        a, b = a.T if ta else a, b.T if tb else b
        form = ta, tb, m, n, k, 0, a.shape[1], 0, b.shape[1], beta, 0, n
        blas.products(ALONE, a.ravel(), b.ravel(), c.ravel(), form)
        np.testing.assert_allclose(c, expected)
