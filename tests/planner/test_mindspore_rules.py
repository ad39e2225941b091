"""MindSpore 1.7's placements, refusals and hazards. The expected values are from its source."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops
from tests.networks import Convolution, Mlp, normal

WHOLE = (1, 1, 1, 1)


def blocks(array, dim):
    boxes = [array.layout.box(array.shape, rank)[dim] for rank in range(8)]
    return [box.start // (box.stop - box.start) for box in boxes]


def test_a_transposed_weight_follows_the_last_axis_of_the_device_matrix():
    weight = Parameter(normal(64, 32), "weight")
    product = ops.MatMul(transpose_b=True).shard(((2, 1), (4, 1)))
    run = sp.simulate(lambda x: product(x, weight), normal(32, 32), devices=8)
    assert blocks(run.output, 0) == [0, 0, 0, 0, 1, 1, 1, 1]
    assert blocks(run.params["weight"], 0) == [0, 1, 2, 3, 0, 1, 2, 3]
    assert (run.params["weight"].shard(6) == weight.asnumpy()[32:48]).all()


def test_repeated_calculation_sits_on_adjacent_ranks():
    weight = Parameter(normal(8, 8), "weight")
    product = ops.MatMul().shard(((1, 4), (4, 1)))
    run = sp.simulate(lambda x: product(x, weight), normal(8, 8), devices=8)
    assert blocks(run.params["weight"], 0) == [0, 0, 1, 1, 2, 2, 3, 3]
    (reduction,) = [event for event in run.trace if event.kind == "all_reduce"]
    assert reduction.groups == ((0, 2, 4, 6), (1, 3, 5, 7))


def test_one_hot_with_split_depth_repeats_on_the_left():
    hot = ops.OneHot().shard(((1, 4), (), ()))
    run = sp.simulate(lambda i: hot(i, 8, Tensor(1.0), Tensor(0.0)), np.arange(8), devices=8)
    assert blocks(run.output, 1) == [0, 1, 2, 3, 0, 1, 2, 3]
    assert (run.output.full() == np.eye(8)).all()


def test_out_strategy_scatters_the_sum():
    product = ops.MatMul().shard(((2, 4), (4, 1)), ((8, 1),))
    a, b = normal(16, 8), normal(8, 4)
    run = sp.simulate(product, a, b, devices=8)
    assert "reduce_scatter" in [event.kind for event in run.trace]
    np.testing.assert_allclose(run.output.shard(5), (a @ b)[10:12])


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "all_gather"),
        ({"enable_alltoall": True}, "all_to_all"),
        ({"rules": "any"}, "all_to_all"),
    ],
)
def test_all_to_all_is_used_only_where_it_is_enabled(options, kind):
    plan = sp.plan(ops.Neg().shard(((1, 8),)), normal(8, 8), devices=8, **options)
    assert [event.kind for event in plan.collectives] == [kind]


def test_a_refusal_gives_the_place_the_numbers_and_the_nearest_legal_strategy():
    neg = ops.Neg().shard(((1, 1, 1, 8),))
    with pytest.raises(sp.StrategyError) as caught:
        sp.plan(lambda x: neg(x), normal(32, 8, 4, 4), devices=8)
    error = caught.value
    assert (error.operator, error.rule) == ("Neg", "G3")
    assert f"test_mindspore_rules.py:{caught.tb.tb_lineno}" in str(error)
    assert "dimension 3 of its input (32, 8, 4, 4) 8 ways: 8 does not divide 4" in str(error)
    assert error.nearest[0][3] == 4
    assert sp.check(neg.shard(error.nearest), normal(32, 8, 4, 4), devices=8)


def refusal(net, *inputs, devices=8, **options):
    with pytest.raises(sp.StrategyError) as caught:
        sp.plan(net, *inputs, devices=devices, **options)
    return caught.value.operator, caught.value.rule


@pytest.mark.parametrize(
    ("strategy", "options", "rule"),
    [
        (((2, 1),), {}, "G1"),
        (((2,), (1, 1)), {}, "G2"),
        (((0, 1), (1, 1)), {}, "G3"),
        (((3, 1), (1, 1)), {}, "G4"),
        (((4, 1), (1, 4)), {}, "G5"),
        (((1, 2), (4, 1)), {}, "agreement"),
        (((2, 1), (1, 1)), {"mode": "auto_parallel"}, "fully_use_devices"),
        (None, {"devices": 16}, "G3"),
    ],
)
def test_general_rules(strategy, options, rule):
    assert refusal(Mlp(strategy), normal(24, 16), **options) == ("MatMul", rule)


def test_six_devices_need_the_other_rulebook():
    assert refusal(Mlp(), normal(24, 16), devices=6)[1] == "G6"
    assert sp.check(Mlp(), normal(24, 16), devices=6, rules="any")


def test_a_parameter_has_one_layout():
    weight = Parameter(normal(8, 8), "weight")
    first, second = ops.MatMul().shard(((1, 1), (1, 8))), ops.MatMul().shard(((1, 8), (8, 1)))

    def net(x):
        return second(first(x, weight), weight)

    assert refusal(net, normal(8, 8)) == ("MatMul", "G8")
    assert sp.check(net, normal(8, 8), devices=8, rules="any")


def test_reshape_takes_no_strategy_unless_it_changes_nothing():
    reshape = ops.Reshape().shard(((16, 1),))
    assert refusal(lambda x: reshape(x, (4, 16)), normal(8, 8))[0] == "Reshape"
    assert sp.check(lambda x: -reshape(x, (8, 8)), normal(8, 8), devices=8)


def test_layer_norm_keeps_its_normalised_axes_whole():
    norm = ops.LayerNorm(1, 1).shard(((2, 4), (4,), (4,)))
    inputs = normal(8, 16), normal(16), normal(16, seed=1)
    assert refusal(norm, *inputs)[0] == "LayerNorm"
    assert sp.check(lambda *x: norm(*x)[0], *inputs, devices=8, rules="any")


@pytest.mark.parametrize(
    ("size", "strategy", "attributes", "rule"),
    [
        (8, ((8, 1, 1, 1), WHOLE), {"stride": (2, 2, 1, 1)}, "C1"),
        (8, (WHOLE, (1, 1, 2, 1)), {"kernel": 2}, "C2"),
        (8, (WHOLE, (2, 1, 1, 1)), {"group": 2}, "C3"),
        (8, ((1, 2, 1, 1), (1, 4, 1, 1)), {}, "C4"),
        (8, ((1, 1, 1, 8), WHOLE), {"kernel": 2, "stride": 2}, "C5"),
        (8, ((1, 1, 1, 2), WHOLE), {"pad_mode": "valid"}, "C6"),
        (14, ((1, 1, 2, 1), WHOLE), {"pad_mode": "valid", "kernel": 3, "stride": 3}, "C7"),
        (8, ((1, 1, 2, 1), WHOLE), {"pad_mode": "pad", "pad": 1, "stride": 2}, "C8"),
        (16, ((1, 1, 1, 4), WHOLE), {"pad_mode": "pad", "pad": (0, 0, 0, 6)}, "C10"),
        (8, ((1, 1, 1, 8), WHOLE), {"kernel": 5}, "C11"),
    ],
)
def test_convolution_rules(size, strategy, attributes, rule):
    net = Convolution(strategy, **attributes)
    assert refusal(net, normal(8, 8, size, size)) == ("Conv2D", rule)


@pytest.mark.parametrize(
    ("strategy", "attributes", "kinds"),
    [
        (((2, 2, 1, 1), (2, 2, 1, 1)), {}, {"all_reduce"}),
        (((2, 1, 2, 2), WHOLE), {}, {"neighbor_exchange"}),
        (((1, 1, 1, 4), (2, 1, 1, 1)), {"dilation": 2}, {"neighbor_exchange"}),
        (((1, 1, 4, 2), WHOLE), {"pad_mode": "pad", "pad": 3}, {"neighbor_exchange"}),
        (((2, 1, 2, 2), WHOLE), {"pad_mode": "valid", "kernel": 2, "stride": 2}, set()),
        (((8, 1, 1, 1), WHOLE), {"group": 4}, set()),
    ],
)
def test_legal_convolutions_match_and_exchange_only_what_they_need(strategy, attributes, kinds):
    net = Convolution(strategy, **attributes)
    report = sp.check(net, normal(8, 8, 16, 16), devices=8, dataset_strategy="as_used")
    assert report
    assert {event.kind for event in report.trace if event.phase == "forward"} == kinds


def test_the_sparse_mean_loss_is_right_and_its_hazard_is_reported():
    logits, labels = normal(16, 4), np.arange(16, dtype=np.int32) % 4
    loss = nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    run = sp.simulate(loss, logits, labels, devices=8, input_grads=True)
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(run.input_grads[0].full(), (softmax - np.eye(4)[labels]) / 16)
    (hazard,) = run.hazards
    assert hazard.kind == "sparse_mean_loss"
    assert "8 times" in hazard.message


def test_gradients_mean_divides_by_the_copies_and_says_so():
    plain = sp.simulate(Mlp(), normal(8, 16), devices=4)
    mean = sp.simulate(Mlp(), normal(8, 16), devices=4, gradients_mean=True)
    np.testing.assert_allclose(mean.grads["w1"].full(), plain.grads["w1"].full() / 4)
    assert {hazard.kind for hazard in mean.hazards} == {"gradients_mean"}
    assert sp.check(Mlp(), normal(8, 16), devices=4, gradients_mean=True)
