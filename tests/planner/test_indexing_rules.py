"""MindSpore 1.7's rules for structural and indexing operators. Expected values are its source's."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops
from simparallel.planner.rulebook.wiring import is_wired
from tests.networks import normal


def starts(array, dim):
    return [array.layout.box(array.shape, rank)[dim].start for rank in array.layout.ranks]


def embed(strategy, shape, out_strategy=None, axis=0):
    table = Parameter(normal(16, 32), "table")
    gather = ops.Gather().shard(strategy, out_strategy)
    ids = np.random.default_rng(0).integers(0, 16, shape)
    run = sp.simulate(lambda: gather(table, Tensor(ids), axis), devices=8)
    assert (run.output.full() == table.asnumpy().take(ids, axis)).all()
    return run, [(event.kind, event.groups) for event in run.trace if event.phase == "forward"]


def test_a_split_vocabulary_is_reduce_scattered_and_repeats_on_the_left():
    run, forward = embed(((4, 1), (1, 1)), (8, 3))
    assert starts(run.params["table"], 0) == [0, 4, 8, 12] * 2
    assert forward == [("reduce_scatter", ((0, 1, 2, 3), (4, 5, 6, 7)))]
    assert starts(run.output, 0) == [0, 2, 4, 6] * 2


def test_indices_that_cannot_be_scattered_are_all_reduced():
    assert embed(((8, 1), (1, 1)), (2, 3))[1] == [("all_reduce", (tuple(range(8)),))]


@pytest.mark.parametrize(
    ("out_strategy", "kind"),
    [(None, "all_reduce"), (((2, 1, 1),), "all_reduce"), (((8, 1, 1),), "reduce_scatter")],
)
def test_the_batch_leads_the_device_matrix_beside_a_split_vocabulary(out_strategy, kind):
    run, forward = embed(((4, 1), (2, 1)), (8, 3), out_strategy)
    assert starts(run.params["table"], 0) == [0, 4, 8, 12] * 2
    assert forward == [(kind, ((0, 1, 2, 3), (4, 5, 6, 7)))]


def test_the_columns_lead_the_device_matrix_beside_a_whole_vocabulary():
    run, forward = embed(((1, 4), (2, 1)), (8, 3))
    assert starts(run.params["table"], 1) == [0, 0, 8, 8, 16, 16, 24, 24]
    assert forward == []


def test_a_split_axis_1_is_scattered_on_the_rows():
    run, forward = embed(((2, 4), (1,)), (5,), axis=1)
    assert forward == [("reduce_scatter", ((0, 1, 2, 3), (4, 5, 6, 7)))]
    assert starts(run.output, 0) == list(range(0, 16, 2))


class Fields(nn.Cell):
    def __init__(self, split=(3, 9), strategy=((2, 1), (1, 2)), kind=ops.Gather, table="normal"):
        super().__init__()
        self.table = Parameter(sp.initializer(table, (12, 8), np.float32))
        name = "manual_split_with_offset" if isinstance(split[0], tuple) else "manual_split"
        self.lookup = kind().shard(strategy).add_prim_attr(name, split)

    def construct(self, ids):
        return self.lookup(self.table, ids, 0)


IDS = np.array([[0, 2, 3, 11], [2, 2, 7, 3]])
FULL = {"devices": 2, "dataset_strategy": "full_batch"}


def test_a_manual_split_trains_in_uneven_shards_without_communication():
    net = Fields()
    optimizer = nn.Momentum(net.trainable_params(), 0.5, 0.9)
    before = net.table.asnumpy()
    run = sp.simulate(net, IDS, optimizer=optimizer, **FULL)
    assert [run.params["table"].shard(rank).shape for rank in (0, 1)] == [(3, 8), (9, 8)]
    assert not run.trace
    assert (run.output.full() == before[IDS]).all()
    expected = before - 0.5 * np.bincount(IDS.ravel())[:, None]
    np.testing.assert_allclose(run.params["table"].full(), expected, atol=1e-6)
    report = sp.check(net, IDS, optimizer=optimizer, steps=2, randomize=True, **FULL)
    assert "input 0" in report.randomized


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0},
        {"gradients_mean": True},
    ],
)
def test_the_gradients_of_a_manual_split_used_twice_are_summed_across_its_copies(options):
    net = Fields(strategy=((2, 1), (2, 2)))
    optimizer = nn.AdamWeightDecay(net.trainable_params())
    report = sp.check(
        lambda ids: net(ids) * net(ids[::-1]),
        IDS,
        optimizer=optimizer,
        steps=2,
        devices=4,
        rules="any",
        **options,
    )
    assert report.verdict == "checked"


def test_each_field_counts_from_its_own_offset():
    net = Fields(((3, 0), (9, 100)))
    run = sp.simulate(net, np.array([[1, 100], [2, 108]]), **FULL)
    assert (run.output.full() == net.table.asnumpy()[[[1, 3], [2, 11]]]).all()


def test_an_index_in_another_field_is_an_error_or_a_row_of_zeros():
    stray = np.array([[0, 2], [1, 3]])
    with pytest.raises(IndexError, match=r"index 2 in column 1 .* 3 to 11"):
        sp.simulate(Fields(), stray, **FULL)
    run = sp.simulate(Fields(kind=ops.EmbeddingLookup), stray, **FULL)
    assert run.output.full().any(2).tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(
    ("net", "devices", "rule"),
    [
        (Fields((3, 8)), 2, "manual-rows"),
        (Fields((12, 0)), 2, "manual-form"),
        (Fields(strategy=None), 2, "manual-strategy"),
        (Fields(strategy=((2, 1), (2, 1))), 2, "manual-fields"),
        (Fields((1, 11)), 2, "manual-small"),
        (Fields(), 4, "manual-repeat"),
        (Fields(table=Tensor(normal(12, 8), np.float32)), 2, "manual-initializer"),
    ],
)
def test_a_manual_split_is_refused_by_its_rule(net, devices, rule):
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(net, IDS, devices=devices)
    assert refusal.value.rule == rule


def ints(*shape):
    return Tensor(np.zeros(shape, np.int32))


def floats(*shape):
    return Tensor(normal(*shape))


X = floats(16, 32)
TABLE = sp.Parameter(X, "table")


@pytest.mark.parametrize(
    ("primitive", "strategy", "arguments", "rule"),
    [
        (ops.Gather(), ((1, 8), (1,)), (X, ints(8), 0), "gather-alignment"),
        (ops.Gather(), ((1, 1, 1), (8,)), (floats(2, 2, 8), ints(8), 0), "gather-ndim"),
        (ops.Gather(), ((2, 4), (1,)), (floats(4, 32), ints(8), 1), "gather-rows"),
        (ops.Gather(), ((4, 1), (2,)), (X, ints(8), 0), "gather-both"),
        (ops.Gather(), ((2, 1), (2, 1)), (X, ints(8, 2), 0), "gather-both"),
        (ops.Gather(), ((2, 2), (1,)), (X, ints(8), 0), "gather-repeat"),
        (ops.Gather(), ((1, 4), (1,)), (X, ints(8), 1), "gather-repeat"),
        (ops.EmbeddingLookup(), ((1, 1), (8,)), (X, ints(8), 2), "lookup-offset"),
        (ops.GatherD(), ((1, 2), (1, 2)), (X, 1, ints(16, 4)), "unsplit-axis"),
        (ops.GatherNd(), ((1, 2), (4, 1)), (X, ints(8, 1)), "unsplit-axis"),
        (ops.ScatterUpdate(), ((2, 1), (1,), (1, 1)), (TABLE, ints(16), X), "unsplit-axis"),
        (ops.ScatterAdd(), ((1, 8), (1,), (1, 8)), (TABLE, ints(16), X), "batch-fallback"),
        (ops.Concat(1), ((1, 2), (1, 2)), ([X, X],), "unsplit-axis"),
        (ops.Split(1, 2), ((1, 2),), (X,), "unsplit-axis"),
        (ops.Slice(), ((2, 1),), (X, (0, 0), (-1, 4)), "slice-part"),
        (ops.StridedSlice(), ((2, 1),), (X, (8,), (16,), (1,)), "slice-part"),
        (ops.StridedSlice(), ((2, 1),), (X, (0,), (16,), (2,)), "slice-stride"),
        (ops.StridedSlice(shrink_axis_mask=1), ((1, 2),), (X, (0,), (1,), (1,)), "slice-mask"),
        (ops.Flatten(), ((4, 1),), (X,), "batch-fallback"),
    ],
)
def test_what_mindspore_refuses_still_runs_under_any_rules(primitive, strategy, arguments, rule):
    primitive.shard(strategy)
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(lambda: primitive(*arguments), devices=8)
    assert (refusal.value.operator, refusal.value.rule) == (primitive.name, rule)
    if primitive.name != "EmbeddingLookup":  # whose rows at these indices are all zeros
        assert sp.check(lambda: primitive(*arguments), devices=8, rules="any")


@pytest.mark.parametrize(
    ("primitive", "arguments", "strategy"),
    [
        (ops.Gather(), (X, ints(8, 2), 0), ((1, 1), (8, 1))),
        (ops.GatherNd(), (X, ints(8, 2)), ((1, 1), (8, 1))),
        (ops.Split(0, 2), (X,), ((1, 8),)),
        (ops.Tile(), (floats(3), (8, 2)), ((8, 1),)),
        (ops.ScatterUpdate(), (TABLE, ints(16), X), ((1, 1), (1,), (1, 1))),
    ],
)
def test_the_default_strategy_is_mindspores(primitive, arguments, strategy):
    plan = sp.plan(lambda: primitive(*arguments), devices=8)
    assert list(plan.strategies.values()) == [strategy]


@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        (lambda x: ops.Pad(((8, 0), (0, 0)))(x), {"local_rows"}),
        (lambda x: ops.Pad(((0, 0), (1, 1)))(x), set()),
        (lambda x: ops.TensorScatterAdd()(x, ints(1, 1), floats(1, 32)), {"local_rows"}),
        (lambda x: ops.Sort()(x)[0], {"second_output"}),
        (lambda x: ops.Tile().shard(((2, 4, 1),))(x, (2, 1, 1)), {"tile_alignment"}),
        (lambda x: ops.Tile().shard(((4, 2),))(x, (1, 2)), set()),
        (
            lambda x: ops.UnsortedSegmentMax().shard(((2, 4), (2,)))(x, ints(16), 1),
            {"ties", "segment_group"},
        ),
    ],
)
def test_hazards_are_reported_where_mindspore_would_be_wrong(call, kinds):
    found = {hazard.kind for hazard in sp.plan(call, X, devices=8, input_grads=True).hazards}
    assert found - {"repeated_loss", "input_gradient_shares"} == kinds


def test_compiling_for_ascend_refuses_a_group_of_three():
    class Net(nn.Cell):
        def construct(self, x):
            return ops.Gather().shard(((3, 1), (1,)))(x, ints(3), 0)

    sp.context.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel", device_num=24, full_batch=True
    )
    net = Net()
    net.set_auto_parallel()
    with pytest.raises(sp.StrategyError, match=r"joins the ranks \(0, 1, 2\)") as refusal:
        net(floats(6, 8))
    assert (refusal.value.operator, refusal.value.rule) == ("Gather", "wiring")


def test_ascend_joins_only_groups_that_its_servers_wire():
    wired = [(3,), (0, 3), (1, 5), (4, 5, 6, 7), (0, 1, 4, 5), (0, 8, 16), range(24)]
    unwired = [(0, 1, 2), (3, 4), (2, 3, 4, 5), (0, 1, 8), (0, 9), range(0, 24, 3)]
    assert all(map(is_wired, wired))
    assert not any(map(is_wired, unwired))
