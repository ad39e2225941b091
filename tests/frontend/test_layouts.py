"""`shard` with layouts on a device matrix whose axes have names."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.frontend.layouts import Layout

X, W = np.random.default_rng(0).standard_normal((2, 8, 8))
layout = Layout((2, 2, 2), ("dp", "sp", "mp"))


def product(*strategy):
    return lambda x, w: ops.MatMul().shard(*strategy)(x, w)


def test_each_rank_holds_the_block_that_its_coordinates_name():
    net = product((layout("mp", "dp"), layout("dp", "sp")))
    run = sp.simulate(net, X, W, devices=8, rules="any", dataset_strategy="as_used")
    for rank, (_, column, row) in enumerate(np.ndindex(2, 2, 2)):
        expected = (X @ W)[4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        np.testing.assert_allclose(run.output.shard(rank), expected)
    assert (run.trace[0].kind, run.trace[0].groups[0]) == ("all_reduce", (0, 4))
    assert sp.check(net, X, W, devices=8).worst_error < 1e-12


def test_a_dimension_splits_over_several_axes_from_major_to_minor():
    def net(x):
        return ops.Neg().shard((layout(("mp", "dp"), "None"),))(x)

    run = sp.simulate(net, X, devices=8)
    for rank, (dp, _, mp) in enumerate(np.ndindex(2, 2, 2)):
        np.testing.assert_array_equal(run.output.shard(rank), -X.reshape(2, 2, 2, 8)[mp, dp])
    assert sp.check(net, X, devices=8).worst_error < 1e-12


def test_an_output_layout_scatters_the_sum():
    inputs = layout("dp", "mp"), layout("mp", "None")
    plan = sp.plan(product(inputs, (layout(("dp", "mp"), "None"),)), X, W, devices=8)
    assert "reduce_scatter" in [e.kind for e in plan.collectives if e.phase == "forward"]
    with pytest.raises(sp.StrategyError, match="rule out_strategy"):
        sp.plan(product(inputs, (layout(("mp", "dp"), "None"),)), X, W, devices=8)


def test_a_meshs_layouts_serve_too():
    mesh = sp.Mesh(dp=2, tp=4)
    net = product((mesh.layout("tp", None), mesh.layout(None, "dp")))
    np.testing.assert_allclose(sp.simulate(net, X, W, devices=8).output.shard(1), (X @ W)[2:4, :4])
    with pytest.raises(sp.Unsupported, match="plain even splits"):
        ops.Neg().shard((mesh.layout("tp", partial="dp"),))


@pytest.mark.parametrize(
    ("strategy", "devices", "rule"),
    [
        ((layout("dp", "sp"), layout("mp", "None")), 8, "layout-agreement"),
        ((layout("dp", "None"), layout("None", "dp")), 8, "layout-axis"),
        ((layout("dp", "None"), layout("None", "mp")), 16, "layout-devices"),
        ((layout("dp"), layout("None", "mp")), 8, "G2"),
    ],
)
def test_layouts_that_do_not_fit_are_refused(strategy, devices, rule):
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(product(strategy), X, W, devices=devices)
    assert (refusal.value.operator, refusal.value.rule) == ("MatMul", rule)


ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def test_a_rank_list_says_which_rank_holds_which_slice():
    listed = Layout((4, 2), ("dp", "mp"), ORDER)
    net = sp.nn.Dense(8, 8, W, has_bias=False)
    net.matmul.shard((listed("dp", "None"), listed("mp", "None")))
    optimizer = sp.nn.Momentum(net.trainable_params(), 0.1, 0.9)
    run = sp.simulate(net, X, devices=8, rules="any")
    for rank, (dp, mp) in zip(ORDER, np.ndindex(4, 2)):
        rows, columns = slice(2 * dp, 2 * dp + 2), slice(4 * mp, 4 * mp + 4)
        np.testing.assert_array_equal(run.params["weight"].shard(rank), W[columns])
        np.testing.assert_allclose(run.output.shard(rank), (X @ W.T)[rows, columns])
    report = sp.check(net, X, devices=8, optimizer=optimizer, steps=2)
    sums = [x.groups for x in report.trace if x.kind == "all_reduce"]
    assert ((0, 4, 1, 5), (2, 6, 3, 7)) in sums
    with pytest.raises(sp.Unsupported, match="rank_list"):
        Layout((4,), ("dp",), [0, 1, 3, 2])


turning = Layout((2, 4, 2), ("dp", "mp", "interleaved_parallel"))
IN_TURNS = turning(("dp", "interleaved_parallel"), "mp"), turning("mp", "None")


def test_each_turn_of_an_interleaved_product_has_its_own_rows_and_collective():
    x = np.concatenate([X, -X / 3])
    scattered = turning(("dp", "interleaved_parallel", "mp"), "None")

    def net(x, w):
        return ops.Tanh().shard((scattered,))(product(IN_TURNS, (scattered,))(x, w))

    np.testing.assert_allclose(sp.simulate(net, x, W, devices=8).output.full(), np.tanh(x @ W))
    report = sp.check(net, x, W, devices=8)
    forward = [e.kind for e in report.trace if e.phase == "forward" and "Tanh" in e.operator]
    assert [e.kind for e in report.trace if e.phase == "forward"].count("reduce_scatter") == 2
    assert not forward  # the second operator takes the turns where they lie


@pytest.mark.parametrize(
    ("net", "rule"),
    [
        (product((turning("dp", ("mp", "interleaved_parallel")), IN_TURNS[1])), "interleave-axis"),
        (product((turning(("dp", "mp", "interleaved_parallel"), "None"),) * 2), "G3"),
        (product(IN_TURNS, (turning(("dp", "mp"), "None"),)), "out_strategy"),
        (ops.Add().shard((IN_TURNS[0], turning("dp", "mp"))), "layout-agreement"),
        (lambda x, w: ops.Neg().shard(IN_TURNS[:1])(sp.Parameter(W)), "interleave-parameter"),
        (product((Layout((8,), ("a",), range(1, 9))("None", "None"),) * 2), "layout-devices"),
    ],
)
def test_turns_and_rank_lists_that_do_not_fit_are_refused(net, rule):
    with pytest.raises(sp.StrategyError, match=f"rule {rule}"):
        sp.plan(lambda x, w: net(x, w), X, W, devices=8)


def test_pools_take_layouts_only_outside_mindspores_rules():
    def net(x):
        return ops.MaxPool(2, 2).shard((layout("mp", "None", "dp", "None"),))(x)

    x = X.reshape(2, 2, 4, 4)
    with pytest.raises(sp.StrategyError, match="rule layout-operator"):
        sp.plan(net, x, devices=8)
    assert sp.check(net, x, devices=8, rules="any").worst_error < 1e-12


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Layout((2, 2), ("a", "a")), ValueError, "a name of its own"),
        (lambda: Layout([2], ("a",)), TypeError, "two tuples"),
        (lambda: Layout((2,), ("a",), [1, 0, 2]), ValueError, "rank_list"),
        (lambda: layout("dp", "dp"), ValueError, "used twice"),
        (lambda: layout("ep"), ValueError, "no axis 'ep'"),
        (lambda: ops.Add().shard((layout("dp"), (2,))), TypeError, "only layouts"),
    ],
)
def test_a_malformed_layout_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
