"""A large product that is judged by some of its terms gets the verdict that all would give."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.checking import local, products
from simparallel.checking.tolerance import magnitudes
from simparallel.operators import REGISTRY
from simparallel.runtime import executor
from tests.networks import normal

KINDS = ["Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "MatMul"]


def check(x, group=1):
    def net(x, w, v):
        return ops.MatMul()(ops.Conv2D(8, 3, stride=2, group=group)(x, w).reshape(8, -1), v)

    weights = normal(8, 8 // group, 3, 3, seed=1), normal(32, 6, seed=2)
    return sp.check(net, x, *weights, devices=2)


@pytest.fixture
def bounded(monkeypatch):
    """Makes every product large, and lists the kinds whose bounds were found to be lower ones."""
    kinds, least = [], products.least_magnitudes

    def confirmed(node, inputs, outputs):
        if (found := least(node, inputs, outputs)) is not None:
            (whole,) = magnitudes(node, inputs, outputs)
            assert found.shape == whole.shape
            assert ((found >= 0) & (found <= whole * (1 + 1e-13))).all()
            assert found.sum() < whole.sum()
            kinds.append(node.kind)
        return found

    monkeypatch.setattr(local, "least_magnitudes", confirmed)
    monkeypatch.setattr(products, "LARGE", 0)
    monkeypatch.setattr(products, "_INDICES", 2)
    monkeypatch.setattr(executor, "BATCH", 1)
    return kinds


@pytest.mark.parametrize(("group", "kinds"), [(1, KINDS), (2, KINDS[2:])])
def test_some_terms_allow_less_than_all(bounded, group, kinds):
    assert check(normal(8, 8, 5, 5), group)
    assert set(bounded) == set(kinds)


def test_a_right_result_passes_though_its_first_terms_are_zero(bounded):
    x = normal(8, 8, 5, 5).copy()
    x[:2] = x[:, :2] = 0
    assert check(x)
    assert set(bounded) == set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("error", [1e-10, np.nan])
def test_one_wrong_element_is_a_mismatch(monkeypatch, bounded, kind, error):
    kernel = REGISTRY[kind].kernel

    def faulty(op, *operands):
        kernel(op, *operands)
        operands[2].flat[-1] += error

    monkeypatch.setattr(REGISTRY[kind], "kernel", faulty)
    with pytest.raises(sp.Mismatch, match=f"The result of {kind} "):
        check(normal(8, 8, 5, 5))
    assert bounded[-1] == kind


def test_narrow_floats_are_judged_by_all_terms_since_their_size_decides_the_verdict(bounded):
    assert sp.check(ops.MatMul(), normal(8, 32), normal(32, 8), devices=2, precision="native")
    assert not bounded
