"""Each fault is made by hand from a right array, and must be called by its name."""

import numpy as np
import pytest

from simparallel.judging.patterns import cause, cause_among_replicas, cause_among_terms
from simparallel.layout.mesh import Mesh

RNG = np.random.default_rng(0)
TERMS = RNG.standard_normal((4, 16, 24))
RIGHT = TERMS.sum(0)
ROWS = Mesh(dp=2, tp=4).layout("tp", None)
ALLOWED = 1e-12


def changed(index, value):
    array = RIGHT.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (RIGHT * 4, 'it is 4 times the unsharded value, and 4 is the size of axis "tp"'),
        (RIGHT / 2, 'it is 1/2 times the unsharded value, and 2 is the size of axis "dp"'),
        (RIGHT * 8, "8 is the number of ranks"),
        (RIGHT * 0.7, "it is 0.7 times the unsharded value"),
        (-RIGHT, "wrong sign"),
        (TERMS[:2].sum(0), "looks like a partial sum"),
        (
            RIGHT.reshape(4, 4, 24)[::-1].reshape(16, 24),
            "permuted: rank 0 holds the shard of rank 3",
        ),
        (changed(slice(4, 8), RIGHT[:4]), "misplaced: rank 1 holds the shard of rank 0"),
        (RIGHT[:, ::-1], "right elements in permuted order"),
        (changed([3, 4, 7, 8, 11, 12], 1.5), "only at shard borders, within 1 of them along dim"),
        (changed(slice(4, 8), 0), "zero wherever it is wrong"),
        (changed((5, 6), 9.25), "only one element"),
        (changed(slice(0, 2), np.nan), "it is NaN where"),
        (RIGHT + 3 * RNG.standard_normal(24), "repeats along dimension 0, as when a bias"),
    ],
)
def test_a_pattern_is_named(actual, words):
    assert words in cause(actual, RIGHT, ALLOWED, ROWS)


def test_a_transposed_result_is_named_without_a_layout():
    square = RIGHT[:, :16]
    assert "transposed" in cause(square.T, square, ALLOWED)


@pytest.mark.parametrize("seed", range(1, 21))
def test_noise_is_given_no_cause(seed):
    noise = np.random.default_rng(seed).standard_normal(RIGHT.shape)
    assert cause(noise, RIGHT, ALLOWED, ROWS) == ""
    assert cause(RIGHT + noise, RIGHT, ALLOWED, ROWS) == ""


def test_a_right_array_has_no_cause():
    assert cause(RIGHT + 1e-13, RIGHT, ALLOWED, ROWS) == ""


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (RIGHT - TERMS[2], "lacks the term of rank 6"),
        (RIGHT + TERMS[1], "the term of rank 5 is counted twice"),
        (TERMS[3], "of the term of rank 7 alone"),
        (TERMS[:2].sum(0), "cut after 2 of its ranks"),
        (TERMS.mean(0), "the mean of the 4 ranks' terms"),
        (TERMS.max(0), "the maximum of the 4 ranks' terms"),
    ],
)
def test_the_fate_of_a_sums_terms_is_named(actual, words):
    assert words in cause_among_terms(actual, dict(enumerate(TERMS, 4)), ALLOWED)


def test_replicas_that_add_up_hold_partial_sums():
    assert "partial sum" in cause_among_replicas(list(TERMS), RIGHT, ALLOWED)
    assert cause_among_replicas([RIGHT, RIGHT * 0], RIGHT, ALLOWED) == ""


def test_a_large_elements_tolerance_does_not_make_small_ones_look_permuted():
    expected = np.array([[1e9, 1], [2, 3]])
    assert cause(expected + [[0, 0.4], [0.7, 0]], expected, expected * 1e-7) == ""
