"""A Parameter that per-rank code reads as Python data has its present values."""

import numpy as np

import simparallel as sp
from simparallel import Parameter, nn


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
