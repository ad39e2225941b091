"""Right code raises no Mismatch, wrong code never passes, and what lies between says so."""

import ml_dtypes
import numpy as np
import pytest

import simparallel as sp
from bench import foreign_tolerance as trials

ROWS = sp.Mesh(tp=2).layout("tp", None)
SCALAR = sp.Mesh(tp=2).layout()
X = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)


def verdicts(kind, dtype, form):
    return {trials.verdict(case, form) for seed in range(3) for case in kind(dtype, seed)}


@pytest.mark.parametrize("form", ["array", "function"])
@pytest.mark.parametrize("kind", [trials.layers, trials.deep, trials.long_sum])
def test_right_code_is_no_mismatch_in_16_bits_and_passes_in_32(kind, form):
    assert "Mismatch" not in verdicts(kind, ml_dtypes.bfloat16, form)
    assert verdicts(kind, np.float32, form) == {"pass"}


@pytest.mark.parametrize("dtype", trials.DTYPES)
def test_a_small_part_that_is_wrong_by_its_own_size_never_passes(dtype):
    assert "pass" not in verdicts(trials.small_parts, dtype, "array")
    decided = "Inconclusive" if np.dtype(dtype).itemsize == 2 else "Mismatch"
    assert verdicts(trials.small_parts, dtype, "function") == {decided}


def test_a_small_row_that_an_array_cannot_decide_asks_for_a_function():
    expected = X * np.float32([[1e-6]] + [[1]] * 7)
    wrong = expected * np.float32(1 + 2e-7)
    wrong[0] /= 2
    with pytest.raises(sp.Inconclusive, match=r"on rank 0 in elements so small.*pass a function"):
        sp.assert_shards(np.split(wrong, 2), expected, ROWS)


def test_a_sum_that_stalls_in_bfloat16_asks_for_a_function():
    total = np.add.accumulate(np.ones(4096, ml_dtypes.bfloat16))[-1]
    assert total == 256
    with pytest.raises(sp.Inconclusive, match=r"a long sum can lose as much.*pass a function"):
        sp.assert_shards([total] * 2, 4096.0, SCALAR)


@pytest.mark.parametrize("factor", [0.5, 0.875, 2])
def test_a_clean_factor_is_no_rounding_in_bfloat16(factor):
    wrong = (factor * X).astype(ml_dtypes.bfloat16)
    with pytest.raises(sp.Mismatch):
        sp.assert_shards(np.split(wrong, 2), X, ROWS)


def test_a_lone_sum_that_cancels_is_decided_by_a_function():
    terms = np.float32([1000, 0.1234, -1000])
    total = terms[0] + terms[1] + terms[2]
    with pytest.raises(sp.Inconclusive, match=r"a sum that cancels.*pass a function"):
        sp.assert_shards([total] * 2, terms.sum(dtype=float), SCALAR)
    sp.assert_shards([total] * 2, np.sum, SCALAR, inputs=(terms,))
    with pytest.raises(sp.Mismatch):
        sp.assert_shards([total * np.float32(1.01)] * 2, terms.sum(dtype=float), SCALAR)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("right", [1e-320, 1e-300, 1.0, 1.7e308])
@pytest.mark.parametrize("wrong", [0.0, 1e-310, -1.7e308, np.inf, np.nan])
@pytest.mark.parametrize("count", [1, 128])
def test_extreme_values_give_a_mismatch_and_no_other_error(right, wrong, count):
    expected = np.full((2, count), right)
    with pytest.raises(sp.Mismatch, match="Worst element"):
        sp.assert_shards([np.full((1, count), wrong)] * 2, expected, ROWS)


def test_rounding_just_past_the_tolerance_is_not_called_a_pending_mean():
    (case,) = trials.long_sum(ml_dtypes.bfloat16, 50)
    assert trials.verdict(case, "array") == "Inconclusive"
