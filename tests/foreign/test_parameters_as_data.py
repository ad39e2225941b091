"""A Parameter that per-rank code reads as Python data has its present values."""

import numpy as np

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops


def test_both_sides_read_a_trained_parameter_anew_at_each_step():
    seen = {"reference": set(), "rank": set()}

    def scaled(side, w):
        seen[side].add(float(w))
        return w * 2

    assert sp.check_spmd(
        lambda w: scaled("reference", w),
        lambda comm, w: scaled("rank", w),
        Parameter(np.array([3.0]), "w"),
        in_layouts=[None],
        out_layouts=[None],
        mesh=sp.Mesh(dp=2),
        optimizer=lambda weights: nn.SGD(weights, 0.5),
        steps=3,
    )
    assert len({round(x, 6) for x in seen["reference"]}) >= 3
    assert len({round(x, 6) for x in seen["rank"]}) >= 3


def test_rounding_in_a_reading_makes_no_rank_repeat_its_collectives():
    class Accumulating(nn.Cell):
        def __init__(self, share):
            super().__init__()
            self.total, self.share = Parameter(Tensor([1.0]), "total"), share

        def construct(self, x):
            ops.assign_add(self.total, ops.AllReduce()(x) * self.share)
            return x * float(self.total)

    def program(comm):  # rank 0 adds 0, which float32 and float64 round alike
        return float(Accumulating(0.3 * comm.rank)(Tensor([0.7])))

    np.testing.assert_allclose(sp.spmd(program, sp.Mesh(dp=2)), [0.7, 0.7 * 1.42], 1e-6)
