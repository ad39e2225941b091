"""Products in registers against NumPy's. Small integers make every order of summation exact."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simparallel.host.buffers import frozen
from simparallel.kernels.products import panels, registers
from tests.kernels.test_jit import ROOT, printed

DTYPES = [np.float32, np.float64]


def assert_exact(dtype, ta, tb, adding, m, n, k):
    """Each operand is a window among NaN, so a stray read shows. So does a stray write."""
    rng = np.random.default_rng(0)

    def window(rows, columns):
        whole = np.full((rows + 2, columns + 3), np.nan, dtype)
        whole[1:-1, 2:-1] = rng.integers(-3, 4, (rows, columns))
        return whole.ravel(), whole[1:-1, 2:-1], (columns + 5, columns + 3)

    a, left, in_a = window(k, m) if ta else window(m, k)
    b, right, in_b = window(n, k) if tb else window(k, n)
    c, result, in_c = window(m, n)
    c[np.isnan(c)] = 0.5
    expected = (left.T if ta else left) @ (right.T if tb else right) + adding * result
    if not adding:
        result.fill(np.nan)
    with (
        mock.patch.object(registers, "suffice", lambda: True),
        mock.patch.object(panels.blas, "products", None),
    ):
        panels.product(frozen(a), frozen(b), c, (ta, tb, m, n, k, *in_a, *in_b, adding, *in_c))
    np.testing.assert_array_equal(result, expected)
    result.fill(0.5)
    assert (c == 0.5).all()


@pytest.mark.parametrize("adding", [0, 1])
@pytest.mark.parametrize(("ta", "tb"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_product_is_exact_and_stays_in_its_window(dtype, ta, tb, adding):
    assert_exact(dtype, ta, tb, adding, 131, 531, 350)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.sampled_from(DTYPES),
    st.tuples(*[st.integers(0, 1)] * 3),
    st.tuples(st.integers(1, 130), st.integers(1, 200), st.integers(1, 40)),
    st.sampled_from([(1, 1, 1), (2, 9, 18), panels.BLOCK]),
)
def test_any_remainder_of_rows_columns_and_terms_is_exact(dtype, flags, sizes, block):
    with mock.patch.multiple(panels, LEAST=(1, 1, 1, 1), BLOCK=block):
        assert_exact(dtype, *flags, *sizes)


@pytest.mark.parametrize("tb", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_turns_that_share_a_factor_get_what_each_would_get_alone(dtype, tb):
    rng = np.random.default_rng(0)
    a, b = (frozen(rng.normal(size=shape).astype(dtype)) for shape in [(4, 7, 90), (2, 130, 90)])
    picks = np.array([[3, 1], [0, 1], [0, 0], [2, 0], [1, 1]])
    together, alone = np.full((2, 5, 7, 130), np.nan, dtype)
    right = b if tb else frozen(b.swapaxes(1, 2).copy())
    with (
        mock.patch.object(registers, "suffice", lambda: True),
        mock.patch.multiple(panels, _BLAS_COPIES=True, CALL=1),
        mock.patch.object(panels.blas, "products", None),
    ):
        panels.matmul_in_turn(picks, a, right, together, False, tb)
        for turn in range(5):
            panels.matmul_in_turn(picks[turn:][:1], a, right, alone[turn:][:1], False, tb)
    np.testing.assert_array_equal(together, alone)
    expected = a[picks[:, 0]].astype(float) @ b[picks[:, 1]].swapaxes(1, 2)
    np.testing.assert_allclose(together, expected, rtol=0, atol=500 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("ta", "tb"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_each_turn_multiplies_the_matrices_that_it_picks(ta, tb):
    rng, (m, n, k) = np.random.default_rng(0), (67, 470, 35)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(3, m, k), (2, k, n)])
    left, right = (frozen(x.swapaxes(1, 2).copy() if t else x) for x, t in [(a, ta), (b, tb)])
    picks, out = np.array([[2, 1], [0, 1], [1, 0], [2, 0]]), np.full((4, m, n), np.nan, np.float32)
    with (
        mock.patch.object(registers, "suffice", lambda: True),
        mock.patch.object(panels.blas, "products", None),
    ):
        panels.matmul_in_turn(picks, left, right, out, ta, tb)
    np.testing.assert_array_equal(out, a[picks[:, 0]] @ b[picks[:, 1]])


OTHER_WIDTH = """
import itertools
from simparallel.kernels.products import vectors
vectors.BYTES = {32: 64, 64: 32}[vectors.BYTES]
from tests.kernels.products.test_panels import DTYPES, assert_exact, registers
for case in itertools.product(DTYPES, *[(0, 1)] * 3, (131, 193), (47, 531), (450,)):
    assert_exact(*case)
print(registers.ROW_BYTES)
"""


def test_blocks_for_the_registers_of_another_processor_are_exact_too(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_LOCATOR_CLASSES", raising=False)
    (row,) = printed(OTHER_WIDTH, ROOT, NUMBA_CACHE_DIR=str(tmp_path))
    assert {int(row), registers.ROW_BYTES} == {64, 256}
