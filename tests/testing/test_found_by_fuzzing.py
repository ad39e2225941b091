"""What the campaigns found, each as its shrunk case."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from tests.networks import normal


def test_a_rank_may_hold_no_row_of_a_convolutions_output():
    def net(x, w):
        return ops.Conv2D(2, (1, 2), pad_mode="same").shard(((1, 1, 3, 1), (1, 1, 1, 1)))(x, w)

    x, w = normal(4, 5, 2, 3), normal(2, 5, 1, 2)
    assert sp.check(net, x, w, devices=6, rules="any")
    output = sp.simulate(net, x, w, devices=6, rules="any").output
    assert output.shard(5).shape == (4, 2, 0, 3)
    last = np.einsum("nih,oi->noh", x[..., 2], w[:, :, 0, 0])
    np.testing.assert_allclose(output.full()[..., 2], last)


@pytest.mark.parametrize("seed", range(4))
def test_a_pending_sum_may_be_reduced_after_an_exact_operator(seed):
    def net(x, w):
        flat = ops.Reshape()(x, (1, 144))
        return x * x, ops.MatMul().shard(((1, 2), (2, 2)))(flat, w)

    x, w = normal(3, 48, seed=seed, dtype=np.float32), normal(144, 4, dtype=np.float32)
    assert sp.check(net, x, w, devices=4, rules="any", precision="native")
