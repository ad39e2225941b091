"""Gradients are added before they are reduced."""

import random

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, nn, ops
from simparallel.operators.accumulate import Accumulate
from tests.networks import normal

COLUMNS = ((1, 1), (4, 1))


class Fan(nn.Cell):
    """Several dense layers read one input, and each leaves a pending sum in its gradient."""

    def __init__(self, strategies):
        super().__init__()
        self.layers = nn.CellList([nn.Dense(8, 8, has_bias=False) for _ in strategies])
        for layer, strategy in zip(self.layers, strategies):
            layer.matmul.shard(strategy)

    def construct(self, x):
        return tuple(layer(x) for layer in self.layers)


def backward(net, x, **options):
    report = sp.check(net, x, devices=4, dataset_strategy="full_batch", **options)
    assert report
    return [event for event in report.trace if event.phase == "backward"]


def reductions(events):
    return [event for event in events if event.kind in ("all_reduce", "reduce_scatter")]


@pytest.mark.parametrize("shape", [(8, 8), (2, 4, 8)], ids=["matrix", "through-reshapes"])
@pytest.mark.parametrize("precision", ["float64", "native"])
def test_the_users_of_a_tensor_share_one_all_reduce(shape, precision):
    found = backward(Fan([COLUMNS] * 3), normal(*shape, dtype="f4"), precision=precision)
    assert [event.kind for event in reductions(found)] == ["all_reduce"]


def test_terms_that_lie_differently_are_reduced_by_group():
    halves = ((1, 1), (2, 1))
    found = reductions(backward(Fan([COLUMNS, halves, COLUMNS, halves]), normal(8, 8, dtype="f4")))
    assert sorted(len(event.groups[0]) for event in found) == [2, 4]


def test_micro_batches_share_the_all_reduce_of_each_weight():
    net = nn.GradAccumulationCell(Fan([((4, 1), (1, 1))] * 2), 4)
    found = backward(net, normal(16, 8, dtype="f4"), input_grads=False)
    assert [event.kind for event in found] == ["all_reduce"] * 2


@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize(("fp32", "itemsize"), [(True, 4), (False, 2)])
def test_gradient_fp32_sync_decides_the_dtype_on_the_wire(fp32, itemsize, uses):
    weight, matmul = Parameter(normal(8, 8, dtype="f4")), ops.MatMul().shard(((4, 1), (1, 1)))

    def net(x):
        half = weight.astype(sp.float16)
        return [matmul(x, half) for _ in range(uses)]

    options = {"gradient_fp32_sync": fp32, "precision": "native", "input_grads": False}
    (event,) = backward(net, normal(8, 8, dtype="f2"), **options)
    assert event.bytes == 2 * 3 * 64 * itemsize


def test_a_term_lost_before_the_reduction_is_a_mismatch(monkeypatch):
    monkeypatch.setattr(Accumulate, "kernel", lambda _, a, b, *rest: np.add(a, b, rest[-1]))
    with pytest.raises(sp.Mismatch, match="Accumulate"):
        backward(Fan([COLUMNS] * 3), normal(8, 8, dtype="f4"))


class Tangle(nn.Cell):
    """Products that share weights and inputs at random, in random stages and dtypes."""

    def __init__(self, rng, stages, ranks):
        super().__init__()
        self.weights = sp.ParameterTuple(
            [Parameter(normal(12, 12, seed=i, dtype="f4") / 4, f"w{i}") for i in range(2)]
        )
        order = [*range(stages), *[rng.randrange(stages) for _ in range(rng.randrange(4))]]
        self.links = nn.CellList([Link(rng, stage, ranks) for stage in order])
        self.picks = [
            [rng.randrange(i + 1), rng.randrange(i + 1), i % 2] for i in range(len(order))
        ]

    def construct(self, x):
        found = [x]
        for link, (first, second, weight) in zip(self.links, self.picks):
            found.append(link(found[first], found[second], self.weights[weight]))
        return found[1:]


class Link(nn.Cell):
    def __init__(self, rng, stage, ranks):
        super().__init__()
        counts = [1, 1, 1]
        for prime in {4: (2, 2), 6: (2, 3)}[ranks]:
            counts[rng.randrange(3)] *= rng.choice([prime, prime, 1])
        m, k, n = counts
        self.matmul, self.pipeline_stage = ops.MatMul().shard(((m, k), (k, n))), stage
        self.dtype, self.folded = rng.choice([sp.float32, sp.float16]), rng.random() < 0.5

    def construct(self, x, residual, weight):
        x = x.reshape(-1).reshape(x.shape) if self.folded else x
        y = self.matmul(x.astype(self.dtype), weight.astype(self.dtype))
        return ops.Tanh()(y).astype(sp.float32) + residual


def check_a_tangle(seed):
    rng = random.Random(seed)
    stages, ranks, micro = rng.randint(1, 3), rng.choice([4, 6]), rng.randint(1, 3)
    net = nn.PipelineCell(Tangle(rng, stages, ranks), micro)
    optimizer = rng.choice([nn.SGD, nn.Adam, nn.Lamb])(net.trainable_params(), 0.01)
    flags = ("enable_parallel_optimizer", "gradient_accumulation_shard", "gradient_fp32_sync")
    return sp.check(
        net,
        normal(micro * rng.choice([5, 12]), 12, dtype="f4"),
        devices=stages * ranks,
        pipeline_stages=stages,
        optimizer=nn.ClippedOptimizer(optimizer),
        steps=2,
        rules="any",
        parallel_optimizer_threshold=0,
        optimizer_weight_shard_size=rng.choice([-1, 2, 3]),
        dataset_strategy=rng.choice(["data_parallel", "full_batch", "as_used"]),
        **{flag: rng.random() < 0.5 for flag in flags},
    )


@pytest.mark.parametrize("seed", range(25))
def test_stages_shards_and_pending_sums_combine(seed):
    assert check_a_tangle(seed)


def test_a_table_in_uneven_blocks_is_summed_and_updated_in_them():
    table = Parameter(sp.initializer("normal", (12, 8)), "table")
    gather = ops.Gather().shard(((2, 1), (1, 2))).add_prim_attr("manual_split", (4, 8))
    rows = np.arange(8).reshape(4, 2) % 4 + [0, 4]

    def net(indices):
        return gather(table, indices, 0), gather(table, indices, 0)

    options = {"devices": 2, "optimizer": nn.Adam([table]), "dataset_strategy": "as_used"}
    run = sp.simulate(net, rows, **options)
    assert [run.params["moment1.table"].shard(rank).shape for rank in (0, 1)] == [(4, 8), (8, 8)]
    assert run.trace == ()
    assert sp.check(net, rows, steps=2, **options)


@pytest.mark.parametrize("second", [((2, 1), (1, 2)), ((1, 1), (1, 4)), ((2, 1), (1, 1))])
def test_a_weight_that_is_cast_once_sums_terms_that_lie_differently(second):
    x, w = np.arange(64.0).reshape(8, 8) % 3, Parameter(np.ones((8, 8), np.float32), "w")

    def net(x):
        half = w.astype(np.float16)
        return tuple(ops.MatMul().shard(s)(x, half) for s in (((4, 1), (1, 1)), second))

    run = sp.simulate(net, x.astype(np.float16), devices=4, rules="any")
    np.testing.assert_array_equal(run.grads["w"].full(), 2 * x.T @ np.ones((8, 8)))
