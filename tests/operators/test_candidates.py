"""The candidate sampler is uniform, and its cost does not depend on its range."""

import numpy as np
import pytest

from simparallel import Tensor, ops


@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("classes", [2**40, 2**62])
def test_a_huge_range_is_covered(unique, classes):
    sampler = ops.UniformCandidateSampler(1, 400, unique, classes, 1, remove_accidental_hits=True)
    drawn = sampler(Tensor(np.array([[5]], np.int64)))[0].asnumpy()
    assert np.bincount(drawn // (classes // 4), minlength=4) == pytest.approx([100] * 4, abs=40)
    assert np.bincount(drawn % 4) == pytest.approx([100] * 4, abs=40)


def test_unique_draws_without_hits_are_all_the_other_classes():
    sampler = ops.UniformCandidateSampler(2, 5, True, 8, 1, remove_accidental_hits=True)
    drawn = sampler(Tensor(np.array([[0, 3], [4, 99], [3, -1]], np.int32)))[0]
    assert sorted(drawn.asnumpy()) == [1, 2, 5, 6, 7]


def test_classes_that_the_dtype_cannot_hold_are_refused():
    with pytest.raises(ValueError, match="int32 cannot hold"):
        ops.UniformCandidateSampler(1, 2, True, 2**40)(Tensor(np.array([[5]], np.int32)))
