"""A plan that disobeys the user is a mismatch, although all its numbers are right."""

import dataclasses

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn, ops
from simparallel.planner import lower, pending, stages, strategy

X = np.random.default_rng(0).standard_normal((10, 8), np.float32)


@pytest.mark.parametrize(
    ("asked", "used"), [("nested", "ceil"), ("ceil", "balanced"), ("balanced", "nested")]
)
def test_shards_cut_by_another_convention(monkeypatch, asked, used):
    mesh = sp.parallel.Layout((2, 4), ("a", "b"))
    negate = ops.Neg().shard((mesh(("a", "b"), "None"),))
    assert sp.check(negate, X, devices=8, rules="any", split=asked)

    def place(node, counts, settings, ranks, right=strategy.place):
        return right(node, counts, dataclasses.replace(settings, split=used), ranks)

    monkeypatch.setattr(strategy, "place", place)
    with pytest.raises(sp.Mismatch, match=f"dimension 0 is cut into .* split='{asked}' gives"):
        sp.check(negate, X, devices=8, rules="any", split=asked)


@pytest.mark.parametrize(("asked", "dtype"), [(True, "float16"), (False, "float32")])
def test_a_gradient_reduced_in_the_wrong_dtype(monkeypatch, asked, dtype):
    net = nn.Dense(8, 4).to_float(sp.float16)
    assert sp.check(net, X, devices=2, gradient_fp32_sync=asked)

    def deferrable(graph, settings, right=pending.deferrable):
        return right(graph, dataclasses.replace(settings, gradient_fp32_sync=not asked))

    monkeypatch.setattr(pending, "deferrable", deferrable)
    with pytest.raises(sp.Mismatch, match=f"gradient is reduced in {dtype}"):
        sp.check(net, X, devices=2, gradient_fp32_sync=asked)


def test_a_strategy_that_is_not_applied(monkeypatch):
    monkeypatch.setattr(strategy, "given", lambda node: None)
    with pytest.raises(sp.Mismatch, match=r"strategy \(\(2, 1\),\), and was given \(\(1, 2\),\)"):
        sp.check(ops.Neg().shard(((1, 2),)), X, devices=2)


def test_a_cell_on_another_stage(monkeypatch):
    net = nn.SequentialCell(nn.Dense(8, 8), nn.Dense(8, 8))
    net[0].pipeline_stage, net[1].pipeline_stage = 0, 1

    def all_on_the_first(graph, settings, right=stages.stage_ranks):
        return dict.fromkeys(right(graph, settings), range(2))

    monkeypatch.setattr(stages, "stage_ranks", all_on_the_first)
    with pytest.raises(sp.Mismatch, match="not those of stage 1"):
        sp.check(net, X, devices=4, pipeline_stages=2, rules="any")


def test_a_tensor_held_in_a_narrower_dtype(monkeypatch):
    monkeypatch.setattr(lower, "widened", lambda dtype: np.dtype(np.float16))
    with pytest.raises(sp.Mismatch, match="hold it in float16, and it is declared as float32"):
        sp.check(ops.Neg(), X, devices=2)


def test_one_rank_does_not_pass_for_several():
    with pytest.raises(sp.Inconclusive, match="ran on 1 of the 8 ranks"):
        sp.check(ops.Neg(), X, devices=8, mode="stand_alone")
