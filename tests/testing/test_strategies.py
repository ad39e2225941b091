import math
import time
from random import Random

import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st
from numba.core import event

import simparallel as sp
from simparallel import nn, ops
from simparallel.layout import redistribute
from simparallel.testing import strategies as sps
from tests.networks import Mlp, megatron, normal

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
seeded = settings(seeded, suppress_health_check=[HealthCheck.too_slow])
searching = settings(seeded, max_examples=500)


@seeded
@given(sps.operator_cases())
def test_a_generated_operator_matches_the_unsharded_run(case):
    assert case.check().devices == case.options["devices"]


@seeded
@given(sps.networks(["MatMul", "Conv2D", "BatchNorm", "Add", "ReLU"], max_operators=5))
def test_a_generated_network_matches_and_keeps_to_its_size(case):
    assert case.check().compared >= len(case.operators) - case.operators.count("Reshape")
    assert 1 <= len(case.operators) <= 5


@settings(seeded, max_examples=200)
@given(sps.illegal_cases())
def test_an_illegal_strategy_is_refused(case):
    assert case.illegal
    with pytest.raises(sp.StrategyError):
        case.check()


@seeded
@given(sps.operator_cases(["MatMul"], devices=st.sampled_from([3, 6]), split="ceil"))
def test_options_may_be_values_or_strategies(case):
    assert case.options["devices"] in (3, 6)
    assert (case.options["split"], case.options["rules"]) == ("ceil", "any")
    assert case.plan(split="nested").partition.settings.split == "nested"


def test_a_failing_case_shrinks_to_a_small_one():
    def reduces(case):
        return any(x.kind == "all_reduce" and x.phase == "forward" for x in case.plan().collectives)

    # Hypothesis cannot always drop a first operator, whose choices fix the shapes of the next.
    networks = sps.networks(["MatMul", "ReLU"], max_operators=4)
    for seed in 1, 2, 3:
        case = find(networks, reduces, settings=searching, random=Random(seed))
        assert len(case.operators) <= 2
        assert case.options["devices"] == 2
        if len(case.operators) == 1:
            break
    assert case.operators == ("MatMul",)
    assert sum(x.size for x in case.inputs) <= 16


def test_a_failing_case_is_shown_as_a_script():
    @settings(seeded, phases=[Phase.generate])
    @given(sps.operator_cases(["MatMul"]))
    def fails(case):
        raise KeyError

    with pytest.raises(KeyError) as caught:
        fails()
    assert "sp.check(net, x0" in "".join(caught.value.__notes__)


@seeded
@given(sps.shardings(Mlp(), normal(8, 16)))
def test_every_operator_of_a_users_network_gets_a_legal_strategy(sharding):
    report = sharding.check()
    assert report
    assert report.plan.strategies == sharding.strategies
    assert {"fc1", "fc2"} <= set(sharding.strategies)
    space = {"sp": sp, "net": sharding.network, "inputs": sharding.inputs}
    exec(sharding.script(), space)
    assert space["strategies"] == sharding.strategies


@seeded
@given(sps.shardings(megatron(), normal(8, 16), devices=8, keep=True))
def test_given_strategies_can_be_kept(sharding):
    assert sharding.plan().strategies["fc1"] == ((2, 1), (1, 4))


class Tied(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = sp.Parameter(normal(8, 8))
        self.encode, self.decode = ops.MatMul(), ops.MatMul(transpose_b=True)

    def construct(self, x):
        return self.decode(self.encode(x, self.weight), self.weight)


@seeded
@given(sps.shardings(Tied(), normal(8, 8), devices=8, rules="mindspore"))
def test_a_shared_parameter_keeps_one_layout_for_mindspore(sharding):
    assert sharding.strategies["encode"][1] == sharding.plan().strategies["decode"][1]


def test_a_network_that_mindspore_cannot_shard_is_refused_or_left_to_the_other_rulebook():
    def net(x):
        return ops.MaxPoolWithArgmax(2, 2)(x)[0]

    x = normal(3, 2, 4, 4)
    assert find(sps.shardings(net, x, devices=8), bool, settings=seeded).options["rules"] == "any"
    with pytest.raises(sp.StrategyError, match=r"MaxPoolWithArgmax.*no legal strategy on 8 ranks"):
        find(sps.shardings(net, x, devices=8, rules="mindspore"), bool, settings=seeded)


@seeded
@given(sps.device_counts("mindspore", 64), st.data())
def test_meshes_have_the_drawn_number_of_ranks(devices, data):
    assert devices in (2, 4) or devices % 8 == 0
    mesh = data.draw(sps.meshes(devices))
    assert (math.prod(mesh.shape.values()), sorted(mesh.ranks)) == (devices, list(range(devices)))


@seeded
@given(sps.shapes(0, 3), st.data())
def test_a_layout_holds_the_shape_that_it_was_drawn_for(shape, data):
    assert len(set(shape)) == len(shape)
    layout, array = data.draw(sps.layouts(shape, partial=True)), normal(*shape)
    np.testing.assert_allclose(sp.shard(array, layout).full(), array, atol=1e-12)
    other = data.draw(sps.shapes(layout=layout))
    assert sp.shard(np.zeros(other), layout).shape == other


@seeded
@given(sps.layout_pairs(partial=True))
def test_a_pair_of_layouts_can_be_redistributed(pair):
    shape, source, target = pair
    moves = redistribute(shape, source, target)
    assert (moves[-1].target if moves else source).splits == target.splits
    assert sorted(source.ranks) == sorted(target.ranks)


def test_layouts_reach_empty_shards_and_two_axes_on_one_dimension():
    def wanted(layout):
        return len(layout.dims[0]) == 2 and (0, 3) in layout.shapes((5, 3))

    assert wanted(find(sps.layouts((5, 3)), wanted, settings=searching))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sps.networks(["Matmul"]), "no operator named 'Matmul'"),
        (lambda: sps.networks([]), "at least one operator"),
        (lambda: sps.networks(max_operators=0), "max_operators"),
        (lambda: sps.networks(devcies=4), "no option 'devcies'"),
        (lambda: sps.operator_cases(["ReluGrad"]), "tested as a part of other"),
        (lambda: sps.operator_cases(rules="jax"), "rules must be one of"),
        (lambda: sps.operator_cases(devices=6, rules="mindspore"), "cannot run on 6"),
        (lambda: sps.shardings(Mlp(), normal(8, 16), mode="auto_parallel"), "semi_auto_parallel"),
        (lambda: sps.layouts((2,), split="odd"), "split must be one of"),
        (lambda: sps.shapes(3, 2), "from 3 to 2"),
    ],
)
def test_a_mistake_is_named_where_the_strategy_is_made(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


@pytest.mark.parametrize("compiling", [True, False])
def test_only_compilation_is_off_the_clock(compiling):
    class Slow(event.Listener):
        def on_start(self, _):
            time.sleep(100)

        def on_end(self, _):
            pass

    # A clock that only sleeping advances, and at once.
    with pytest.MonkeyPatch.context() as patch:
        now = [time.perf_counter()]
        patch.setattr(time, "perf_counter", lambda: now[0])
        patch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))

        @settings(derandomize=True, database=None, max_examples=2, deadline=10_000)
        @given(sps.shapes())
        def slow(shape):
            if compiling:
                with event.install_listener("numba:compile", Slow()):
                    assert numba.njit(lambda: 1)() == 1
            else:
                time.sleep(100)

        if compiling:
            slow()
        else:
            with pytest.raises(Exception, match="deadline"):
                slow()


@seeded
@given(sps.shardings(megatron(), normal(8, 16), keep=True))
def test_the_drawn_device_count_has_room_for_kept_strategies(sharding):
    assert sharding.plan().strategies["fc1"] == ((2, 1), (1, 4))


def test_no_layout_is_drawn_for_an_impossible_shape():
    with pytest.raises(ValueError, match="positive"):
        sps.layouts((4, -1))
