"""The cost model's figures, worked out by hand, and its collectives against those that run."""

from collections import Counter

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, nn, ops
from simparallel.planner import cost
from simparallel.planner.lower import lower
from simparallel.testing.campaign import Campaign
from tests.networks import megatron, normal


class Product(nn.Cell):
    def __init__(self, strategy):
        super().__init__()
        self.w = Parameter(np.ones((32, 16), np.float32))
        self.product = ops.MatMul().shard(strategy)

    def construct(self, x):
        return self.product(x, self.w)


X, BY_BATCH = np.ones((64, 32), np.float32), ((4, 1), (1, 1))
FAST = {"flops": 1e30, "memory_bandwidth": 1e30}
LINKS = {
    "intra_node_bandwidth": 1e3,
    "inter_node_bandwidth": 1e2,
    "intra_node_latency": 1.0,
    "inter_node_latency": 7.0,
}


def test_compute_is_each_ranks_arithmetic():
    links = dict.fromkeys(LINKS, 1e30) | {"intra_node_latency": 0}
    cluster = sp.Cluster(flops=1e3, memory_bandwidth=1e30, **links)
    # The product and the weight's gradient, and filling the output's gradient with ones.
    operations = 2 * (2 * 64 * 32 * 16 + 64 * 16) / 4
    plan = sp.plan(Product(BY_BATCH), X, devices=4, cluster=cluster)
    assert plan.cost == pytest.approx(operations / 1e3)


@pytest.mark.parametrize(("per_node", "latency", "bandwidth"), [(4, 1, 1e3), (2, 7, 1e2)])
def test_the_backward_all_reduce_takes_the_slowest_link_of_its_group(per_node, latency, bandwidth):
    cluster = sp.Cluster(per_node, **FAST, **LINKS)
    received = 2 * (32 * 16 * 4) * 3 / 4
    plan = sp.plan(Product(BY_BATCH), X, devices=4, cluster=cluster)
    assert plan.cost == pytest.approx(2 * 2 * latency + received / bandwidth)


def test_groups_inside_nodes_take_the_fast_link():
    cluster = sp.Cluster(2, **FAST, **LINKS)
    options = {"devices": 4, "cluster": cluster, "dataset_strategy": "as_used"}
    plan = sp.plan(Product(((2, 2), (2, 1))), X, **options)
    assert [e.groups for e in plan.collectives] == [((0, 1), (2, 3)), ((0, 2), (1, 3))]
    assert plan.cost == pytest.approx((2 * 1 + 32 * 16 * 4 / 1e3) + (2 * 7 + 16 * 16 * 4 / 1e2))


def test_peak_memory_counts_each_shard_that_is_alive():
    # While the weight's gradient is reduced: x, w, the output and its gradient, and both gradients.
    elements = 16 * 32 + 32 * 16 + 2 * 16 * 16 + 2 * 32 * 16
    assert sp.plan(Product(BY_BATCH), X, devices=4).memory == 4 * elements


def test_an_optimizer_adds_its_state_and_updates_in_place():
    net, x = megatron(), normal(8, 16)
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    added = (
        sp.plan(net, x, devices=8, optimizer=optimizer).memory - sp.plan(net, x, devices=8).memory
    )
    velocities = (16 * 32 + 32 * 8) // 4 * 8
    assert velocities <= added <= velocities + 16  # and its rate and momentum


def held_by_the_program(program):
    """The most that rank 0 holds if it runs the instructions and frees each slot when it can."""
    live, peak = set(program.leaves.values()) & set(sum(program.releases, program.results)), 0
    for instruction, released in zip(program.instructions, program.releases):
        live.update(instruction.writes)
        held = [cost.shard_bytes(slot, slot.layout) for slot in live if 0 in slot.layout.ranks]
        peak = max(peak, sum(held))
        live.difference_update(released)
    return peak


def itemised(plan):
    return Counter(
        (move.kind, move.elements(shift.tensor.shape) * shift.tensor.dtype.itemsize)
        for shift in plan.partition.ledger.shifts
        for move in shift.moves
        if move.elements(shift.tensor.shape)
    )


def compare_with_the_trace(case):
    """Returns the number of collectives."""
    plan, run = case.plan(), case.simulate(steps=1)
    assert plan.collectives == run.trace
    assert itemised(plan) == Counter(
        (event.kind, event.bytes) for event in run.trace if event.bytes
    )
    return len(run.trace)


def test_predicted_collectives_are_the_executed_trace():
    campaign = Campaign(seed=6, kinds=("network",), operators=None)
    assert sum(compare_with_the_trace(campaign.case(index)) for index in range(40)) > 100


def test_modelled_memory_is_no_less_than_the_program_holds():
    campaign = Campaign(seed=7, kinds=("network",), operators=("MatMul", "ReLU", "Conv2D"))
    for index in range(60):
        plan = campaign.case(index).plan(optimizer=None)
        if not any(node.kind == "Accumulate" for node in plan.partition.graph.nodes):
            assert plan.memory >= held_by_the_program(lower(plan.partition))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"flops": 0}, ValueError, "flops must be finite and above 0"),
        ({"inter_node_latency": -1}, ValueError, "at least 0"),
        ({"memory_bandwidth": float("nan")}, ValueError, "finite"),
        ({"ranks_per_node": 2.5}, ValueError, "whole number"),
        ({"flops": "fast"}, TypeError, "must be a number"),
    ],
)
def test_a_cluster_refuses_impossible_figures(options, error, message):
    with pytest.raises(error, match=message):
        sp.Cluster(**options)


@pytest.mark.parametrize(
    ("text", "size"), [("16GB", 16 * 10**9), ("1.5 GiB", 3 * 2**29), ("2e9", 2 * 10**9), (64.0, 64)]
)
def test_a_memory_limit_may_have_a_unit(text, size):
    assert sp.planner.Settings(memory_limit=text).memory_limit == size


def test_a_sum_of_gradients_that_goes_back_to_an_earlier_stage_is_itemised_as_it_runs():
    class Twice(nn.Cell):
        def __init__(self):
            super().__init__()
            self.add = ops.Add().shard(((1, 2), (1, 2)))
            self.neg = ops.Neg().shard(((1, 2),))
            self.abs = ops.Abs().shard(((1, 2),))

        def construct(self, x):
            return self.add(self.neg(x), self.abs(x))

    net = nn.SequentialCell([nn.ReLU(), Twice()])
    net[0].pipeline_stage, net[1].pipeline_stage = 0, 1
    options = {"devices": 4, "rules": "any", "pipeline_stages": 2, "input_grads": True}
    run = sp.simulate(net, normal(4, 4), **options)
    assert itemised(run.plan) == Counter((event.kind, event.bytes) for event in run.trace)
