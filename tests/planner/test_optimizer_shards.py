"""enable_parallel_optimizer shrinks what each rank keeps, and changes no result."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn
from simparallel.graph import Value
from simparallel.planner import optimizer_shards
from simparallel.planner.settings import Settings
from tests.networks import Mlp, megatron, normal

X = normal(16, 16)
SHARDED = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}


def run(net, devices=8, **options):
    optimizer = nn.Adam(net.trainable_params(), 0.01)
    return sp.simulate(net, X, devices=devices, optimizer=optimizer, steps=2, **options)


def shapes(found, name):
    return {
        found.params[key].shard(0).shape for key in (name, f"moment1.{name}", f"moment2.{name}")
    }


def test_each_rank_keeps_its_share_and_gets_the_same_result():
    plain, sharded = run(megatron(4, 2)), run(megatron(4, 2), **SHARDED)
    assert (shapes(plain, "w1"), shapes(plain, "w2")) == ({(16, 16)}, {(16, 8)})
    assert (shapes(sharded, "w1"), shapes(sharded, "w2")) == ({(4, 16)}, {(4, 8)})
    for name, array in plain.params.items():
        np.testing.assert_allclose(sharded.params[name].full(), array.full(), atol=1e-12)


@pytest.mark.parametrize("mode", ["semi_auto_parallel", "data_parallel"])
def test_weights_are_gathered_and_gradients_scattered(mode):
    found = [(event.phase, event.kind) for event in run(Mlp(), mode=mode, **SHARDED).trace]
    assert found == [("forward", "all_gather")] * 2 + [("backward", "reduce_scatter")] * 2


def test_a_shard_size_makes_groups_of_the_nearest_copies():
    found = run(megatron(4, 2), optimizer_weight_shard_size=2, **SHARDED)
    gather = next(e for e in found.trace if e.kind == "all_gather" and e.bytes == 8 * 8 * 16 * 8)
    assert gather.groups == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert shapes(found, "w1") == {(8, 16)}
    assert shapes(run(megatron(4, 2), optimizer_weight_shard_size=3, **SHARDED), "w1") == {(16, 16)}


def test_small_parameters_and_those_that_opt_out_stay_whole():
    found = run(Mlp(), enable_parallel_optimizer=True, parallel_optimizer_threshold=4)
    assert (shapes(found, "w1"), shapes(found, "w2")) == ({(2, 32)}, {(32, 8)})  # 4 kB and 2 kB
    net = Mlp()
    net.w1.parallel_optimizer = False
    assert shapes(run(net, **SHARDED), "w1") == {(16, 32)}


def test_only_any_rules_look_past_dimension_0():
    def net():
        return Mlp(((1, 1), (1, 1)), ((1, 1),), ((1, 1), (1, 1)))

    assert shapes(run(net(), 32, **SHARDED), "w1") == {(16, 32)}
    assert shapes(run(net(), 32, rules="any", **SHARDED), "w1") == {(16, 1)}


def test_gradients_mean_still_divides_by_the_copies():
    plain, sharded = (run(Mlp(), gradients_mean=True, **more) for more in ({}, SHARDED))
    np.testing.assert_allclose(sharded.grads["w1"].full(), plain.grads["w1"].full())


@pytest.mark.parametrize(("each", "count"), [(True, 4), (False, 2)])
def test_gradient_accumulation_shard_scatters_every_micro_batch(each, count):
    net = nn.GradAccumulationCell(Mlp(), 2)
    trace = run(net, gradient_accumulation_shard=each, **SHARDED).trace
    assert [e.kind for e in trace if e.phase == "backward"] == ["reduce_scatter"] * count


@pytest.mark.parametrize(
    ("mode", "devices", "optimizer", "reason"),
    [
        ("stand_alone", 1, nn.Lamb, "in stand_alone mode"),
        ("data_parallel", 2, nn.Adam, "where it shards AdamWeightDecay"),
        ("data_parallel", 4, nn.Lamb, "over 4 data_parallel ranks with 2 parameters"),
    ],
)
def test_the_context_refuses_what_mindspore_cannot_shard(mode, devices, optimizer, reason):
    sp.context.set_auto_parallel_context(
        parallel_mode=mode, device_num=devices, enable_parallel_optimizer=True
    )
    with pytest.raises(sp.StrategyError, match=reason):
        optimizer(Mlp().trainable_params(), 0.1)


@pytest.mark.parametrize(
    ("dims", "expected"),
    [(("a", "c"), (("a", "b"), "c")), (("c", "a"), (("c", "b"), "a"))],
    ids=["in the mesh's order", "transposed"],
)
def test_the_copies_are_found_between_the_axes_in_use(dims, expected):
    mesh = sp.Mesh(a=2, b=2, c=2)
    weight = Value((8, 8), np.dtype(float))
    found = optimizer_shards.sharded(weight, mesh.layout(*dims), Settings(8))
    assert found == mesh.layout(*expected)
