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
