import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.bus import collectives


def resplit(ranks):
    return lambda x: ops.Neg().shard(((1, ranks),))(ops.Neg().shard(((ranks, 1),))(x))


@pytest.mark.parametrize("shape", [(4, 5), (301, 299)])
def test_an_all_to_all_of_small_or_large_pieces_is_right(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    run = sp.simulate(resplit(3), x, devices=3, rules="any")
    for held, due in zip(run.output.shards, np.array_split(x, 3, 1), strict=True):
        np.testing.assert_array_equal(held, due)
    assert run.trace == run.plan.collectives
    assert [event.kind for event in run.trace] == ["all_to_all"]


def test_a_small_tensor_is_not_cut_for_each_pair_of_ranks(monkeypatch):
    pieces, cut = [], collectives.cut
    monkeypatch.setattr(collectives, "cut", lambda *x: pieces.extend(found := cut(*x)) or found)
    sp.simulate(resplit(300), np.ones((4, 5)), devices=300, rules="any")
    assert 300 <= len(pieces) <= 3 * 300
