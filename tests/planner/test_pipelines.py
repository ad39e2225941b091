"""Stages run on their own ranks, joined by send/recv, and micro-batches add up."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, nn, ops
from tests.networks import normal

X = normal(16, 8)


class Layer(nn.Cell):
    def __init__(self, stage, strategy=((2, 1), (1, 2)), weight=None, seed=0):
        super().__init__()
        self.w = Parameter(normal(8, 8, seed=seed) / 3) if weight is None else weight
        self.matmul, self.tanh = ops.MatMul().shard(strategy), ops.Tanh().shard(((2, 2),))
        self.pipeline_stage = stage

    def construct(self, x):
        return self.tanh(self.matmul(x, self.w))


def chain(*stages):
    return nn.SequentialCell([Layer(stage, seed=i) for i, stage in enumerate(stages)])


def sends(trace):
    return [(event.phase, event.groups) for event in trace if event.kind == "send_recv"]


ONWARD, BACK = tuple((r, r + 4) for r in range(4)), tuple((r + 4, r) for r in range(4))


def test_each_stage_holds_only_its_own_weights_and_state():
    net = nn.PipelineCell(chain(0, 1), 2)
    optimizer = nn.Adam(net.trainable_params())
    run = sp.simulate(net, X, devices=8, pipeline_stages=2, optimizer=optimizer)
    for stage, ranks in enumerate((range(4), range(4, 8))):
        for array in (run.grads[f"{stage}.w"], run.params[f"moment1.{stage}.w"]):
            assert array.layout.ranks == ranks
    assert run.output.layout.ranks == range(4, 8)
    assert run.params["global_step"].layout.ranks == range(8)
    with pytest.raises(IndexError, match="Rank 0 holds nothing"):
        run.params["1.w"].shard(0)


def test_only_one_send_per_micro_batch_and_pass_crosses_stages():
    net = nn.PipelineCell(nn.SequentialCell(Layer(0), Layer(1, ((2, 2), (2, 1)))), 4)
    run = sp.simulate(net, X, devices=8, pipeline_stages=2)
    assert sends(run.trace) == [("forward", ONWARD)] * 4 + [("backward", BACK)] * 4
    for event in run.trace:
        if event.kind != "send_recv":
            assert all(max(group) < 4 or min(group) >= 4 for group in event.groups)
    assert run.trace == run.plan.collectives


def test_a_residual_and_its_branch_go_back_as_one_sum():
    class Residual(Layer):
        def construct(self, x):
            return ops.Add().shard(((2, 2), (2, 2)))(x, super().construct(x))

    net = nn.SequentialCell(Layer(0), Residual(1, ((2, 2), (2, 1))))
    plan = sp.plan(net, X, devices=8, pipeline_stages=2, rules="any")
    assert sends(plan.collectives) == [("forward", ONWARD), ("backward", BACK)]


def test_outputs_and_gradients_are_summed_over_micro_batches():
    first, second = normal(8, 8, seed=0) / 3, normal(8, 8, seed=1) / 3
    hidden = np.tanh(X @ first)
    output = np.tanh(hidden @ second)
    slope = ((1 - output**2) @ second.T) * (1 - hidden**2)
    net = nn.PipelineCell(nn.MicroBatchInterleaved(chain(0, 1), 2), 2)
    run = sp.simulate(net, X, devices=8, pipeline_stages=2, input_grads=True)
    np.testing.assert_allclose(run.output.full(), output.reshape(4, 4, 8).sum(0))
    np.testing.assert_allclose(run.grads["0.w"].full(), X.T @ slope)
    np.testing.assert_allclose(run.input_grads[0].full(), slope @ first.T)


def test_a_weight_that_two_stages_share_crosses_once_each_way():
    shared = Parameter(normal(8, 8) / 3, "shared")
    layers = [Layer(0, weight=shared), Layer(1, ((2, 2), (2, 1)), shared)]
    net = nn.PipelineCell(nn.SequentialCell(layers), 4)
    options = {"devices": 8, "pipeline_stages": 2, "optimizer": nn.Lamb([shared], 0.1)}
    report = sp.check(net, X, steps=2, **options)
    assert report
    assert [phase for phase, _ in sends(report.trace)] == ["forward"] * 5 + ["backward"] * 5


def test_an_operator_outside_the_stages_joins_its_latest_input():
    first, second = Layer(0), Layer(1)
    second.w.name = "other"

    def net(x, y):
        hidden = first(x * 2)
        return hidden + second(hidden) - y

    partition = sp.plan(net, X, X, devices=8, pipeline_stages=2, rules="any").partition
    starts = {node.kind: partition.ranks_of(node).start for node in partition.chosen}
    assert (starts["Mul"], starts["Add"], starts["Sub"]) == (0, 4, 4)
    inputs = [leaf.value for leaf in partition.graph.leaves if leaf.kind == "input"]
    assert [partition.home(value).ranks.start for value in inputs] == [0, 4]


@pytest.mark.parametrize(
    ("stages", "micro", "options", "rule"),
    [
        ((0, 1), 2, {"devices": 8, "pipeline_stages": 3}, "pipeline-devices"),
        ((0, 0), 2, {"devices": 8, "pipeline_stages": 2}, "pipeline-stages"),
        ((0, 1, 2), 2, {"devices": 8, "pipeline_stages": 2}, "pipeline-stages"),
        ((0, 1, 0), 2, {"devices": 8, "pipeline_stages": 2}, "pipeline-order"),
        ((0, 1), 1, {"devices": 8, "pipeline_stages": 2}, "micro-batches"),
        (
            (0, 1),
            2,
            {"devices": 8, "pipeline_stages": 2, "mode": "auto_parallel"},
            "pipeline-search",
        ),
        ((0, 1), 2, {"devices": 4, "pipeline_stages": 2}, "G5"),
    ],
)
def test_an_impossible_pipeline_is_refused(stages, micro, options, rule):
    with pytest.raises(sp.StrategyError) as caught:
        sp.plan(nn.PipelineCell(chain(*stages), micro), X, **options)
    assert caught.value.rule == rule


def test_any_rules_allow_a_stage_to_come_round_again():
    assert sp.check(chain(0, 1, 2, 0, 1, 2), X, devices=12, pipeline_stages=3, rules="any")


@pytest.mark.parametrize("search", [{"rules": "any"}, {"search_mode": "sharding_propagation"}])
def test_a_search_divides_the_ranks_of_one_stage(search):
    net = nn.PipelineCell(nn.SequentialCell(Layer(0, None), Layer(1, None, seed=1)), 2)
    report = sp.check(net, X, devices=8, pipeline_stages=2, mode="auto_parallel", **search)
    assert report
    partition = report.plan.partition
    assert {partition.placements[node].ranks for node in partition.chosen} == {
        range(4),
        range(4, 8),
    }


def test_a_batch_that_does_not_divide_is_named():
    with pytest.raises(ValueError, match="does not divide into 3 micro-batches"):
        sp.plan(nn.PipelineCell(chain(0), 3), X, devices=4)


def test_micro_batches_stay_split_in_data_parallel_mode():
    net = nn.GradAccumulationCell(nn.Dense(8, 4, has_bias=False), 2)
    report = sp.check(net, X.astype("f4"), devices=4, mode="data_parallel", input_grads=False)
    assert [e.kind for e in report.trace if e.phase == "backward"] == ["all_reduce"]


def test_batch_norm_on_micro_batches_is_a_hazard():
    plan = sp.plan(nn.GradAccumulationCell(nn.BatchNorm1d(8), 2), X.astype("f4"), devices=4)
    assert "micro_batch_statistics" in [hazard.kind for hazard in plan.hazards]
