"""The planner asks its rulebook, and leaves the graph as it found it."""

import dataclasses

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.graph import Node
from simparallel.planner import PlannedPartition, Settings
from simparallel.planner.partition import Partition
from simparallel.planner.rulebook import BY_NAME
from tests.networks import megatron, normal


def test_another_version_is_another_rulebook(monkeypatch):
    softmax = ops.Softmax().shard(((1, 4),))
    with pytest.raises(sp.StrategyError, match="unsplit-axis"):
        sp.plan(softmax, normal(8, 8), devices=4)
    older = BY_NAME["mindspore"]
    entries = {**older.entries, "Softmax": older.default_entry.without_limits()}
    monkeypatch.setitem(BY_NAME, "mindspore", dataclasses.replace(older, entries=entries))
    assert sp.check(softmax, normal(8, 8), devices=4)


def test_planning_changes_no_node():
    def described(graph):
        return [[repr(getattr(node, name)) for name in Node.__slots__] for node in graph.nodes]

    net = megatron()
    optimizer = sp.nn.SGD(net.trainable_params(), 0.1)
    plan = sp.plan(net, normal(8, 16), devices=8, gradients_mean=True, optimizer=optimizer)
    graph = plan.partition.graph
    before = described(graph)
    PlannedPartition(graph, Settings(16, gradients_mean=True, strategies={"fc1": ((1, 1), (1, 8))}))
    assert described(graph) == before


@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_mean_divides_by_the_ranks_that_hold_a_slice(sharded):
    net, x = megatron(), normal(8, 16)
    options = {"enable_parallel_optimizer": sharded, "parallel_optimizer_threshold": 0}
    options |= {"devices": 8, "optimizer": sp.nn.SGD(net.trainable_params(), 0.1)}
    summed = sp.simulate(net, x, **options).grads["w1"].full()
    mean = sp.simulate(net, x, gradients_mean=True, **options).grads["w1"].full()
    np.testing.assert_allclose(mean, summed / 2)  # 8 ranks hold its 4 slices


def test_a_miscounted_divisor_is_a_mismatch(monkeypatch):
    monkeypatch.setattr(Partition, "copies", lambda self, leaf: self.settings.devices)
    with pytest.raises(sp.Mismatch, match="it is 8, and 2 ranks hold each slice"):
        sp.check(megatron(), normal(8, 16), devices=8, gradients_mean=True)
