"""Rounding may decide between NaN and infinity, and nothing else goes unjudged for that."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import kernels, ops
from tests.networks import normal


def check_batch_norm(constant):
    """Channel 0 is rounding noise, or exactly 0, times infinity."""
    x = normal(12, 2)
    x[:, 0] = constant
    moving = [sp.Parameter(np.ones(2), name, requires_grad=False) for name in "mv"]
    norm = ops.BatchNorm(True).shard(((3, 1), (1,), (1,), (1,), (1,)))
    gamma, beta = np.array([np.inf, 2]), np.array([0.5, 1])
    return sp.check(lambda *given: norm(*given, *moving)[0], x, gamma, beta, devices=3, rules="any")


@pytest.mark.parametrize("constant", [0.1, 0.3, 0.7, 1.1])
def test_rounding_noise_times_infinity_is_no_mismatch(constant):
    assert check_batch_norm(constant).unproven == ("the output 0",)


@pytest.mark.parametrize(("channel", "value"), [(0, 0.5), (1, 0.5), (1, np.nan), (1, np.inf)])
def test_a_wrong_value_in_or_beside_undecided_elements_is_a_mismatch(monkeypatch, channel, value):
    normalize = kernels.norm.normalize

    def spoiled(*operands):
        normalize(*operands)
        operands[5][0, channel] = value

    monkeypatch.setattr(kernels.norm, "normalize", spoiled)
    with pytest.raises(sp.Mismatch, match="BatchNorm"):
        check_batch_norm(0.1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_masked_score_must_stay_minus_infinity(monkeypatch, value):
    softmax = kernels.softmax.softmax

    def spoiled(x, out, log):
        softmax(x, out, log)
        out[np.isinf(out)] = value

    x = normal(4, 4)
    x[1, 2] = -np.inf
    monkeypatch.setattr(kernels.softmax, "softmax", spoiled)
    with pytest.raises(sp.Mismatch, match="LogSoftmax"):
        sp.check(ops.LogSoftmax(), x, devices=2)
