"""auto_parallel finds the cheapest plan, within its limits."""

import random
import warnings
from contextlib import nullcontext

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, context, nn, ops, parallel
from simparallel.models.resnet import ResNet50
from simparallel.planner.ledger import Ledger
from simparallel.planner.partition import Partition
from simparallel.planner.search import solve
from simparallel.planner.search.integer import IntegerProgram, Linear
from simparallel.planner.search.problem import Problem
from simparallel.planner.search.varying import Clock
from tests.networks import Mlp, normal
from tests.planner import brute_force

AUTO = {"mode": "auto_parallel"}
# Slow enough at computing that splitting small tensors pays.
SLOW = sp.Cluster(flops=1e8, memory_bandwidth=1e9, intra_node_latency=1e-8)


def lazy(*shape, dtype=sp.float32):
    return sp.initializer("ones", shape, dtype)


class WideMlp(nn.Cell):
    def __init__(self, width, hidden):
        super().__init__()
        self.w1, self.w2 = Parameter(lazy(width, hidden)), Parameter(lazy(hidden, width))
        self.fc1, self.relu, self.fc2 = ops.MatMul(), ops.ReLU(), ops.MatMul()

    def construct(self, x):
        return self.fc2(self.relu(self.fc1(x, self.w1)), self.w2)


class Branches(nn.Cell):
    """Several products read one tensor and one weight, and their gradients meet in sums."""

    def __init__(self, count):
        super().__init__()
        self.count, self.w = count, Parameter(normal(16, 16))
        self.relu, self.product, self.add = ops.ReLU(), ops.MatMul(), ops.Add()

    def construct(self, x):
        total = hidden = self.relu(x)
        for _ in range(self.count):
            total = self.add(total, self.product(hidden, self.w))
        return total


@pytest.mark.parametrize("seed", range(24))
def test_every_kind_of_search_equals_brute_force(seed):
    assert brute_force.compare_with_brute_force(seed, most=60) > 0


@pytest.mark.parametrize("seed", range(100, 112))
def test_the_integer_program_alone_equals_brute_force(seed, monkeypatch):
    monkeypatch.setattr(solve, "eliminate", lambda *arguments: None)
    assert brute_force.compare_with_brute_force(seed, most=30) > 0


@pytest.mark.parametrize(
    ("coefficient", "outcome"),
    [(1.0, nullcontext()), (1e30, pytest.raises(sp.Unsupported, match="Model error"))],
)
def test_a_model_that_highs_rejects_is_no_proof_that_nothing_fits(coefficient, outcome):
    program = IntegerProgram([])
    form = Linear(program.variables(1), np.array([coefficient]))
    program.require(form, -1, 1)
    with outcome:
        assert program.minimise(form, coefficient, Clock(10)) == (None, np.inf, True)


def staged():
    net = nn.SequentialCell([nn.Dense(16, 16), nn.ReLU(), nn.Dense(16, 16), nn.Dense(16, 8)])
    for stage, cell in zip((0, 0, 1, 1), net):
        cell.pipeline_stage = stage
    return net


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: Branches(3), {"rules": "any"}),
        (lambda: Branches(2), {"rules": "any", "enable_parallel_optimizer": True}),
        (lambda: Mlp(dtype=np.float32).to_float(sp.float16), {"fully_use_devices": False}),
        (staged, {"rules": "any", "pipeline_stages": 2}),
    ],
)
def test_the_search_prices_any_choice_as_the_real_plan_does(build, options):
    def plan(**more):
        net = build()
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        x = np.ones((8, 16), net.trainable_params()[0].dtype)
        more |= {"cluster": SLOW, "parallel_optimizer_threshold": 0, **AUTO, **options}
        return sp.plan(net, x, devices=8, optimizer=optimizer, input_grads=True, **more)

    first, rng = plan(), random.Random(0)
    graph, settings = first.partition.graph, first.partition.settings
    names = brute_force.choices(first)
    candidates = {node: names[node.name] for node in first.partition.chosen}
    problem = Problem(graph, settings, candidates, 0.0, Clock())
    for _ in range(12):
        choice = [rng.randrange(min(size, rng.choice([2, 99]))) for size in problem.sizes]
        chosen = problem.strategies(choice)
        real = plan(strategies={node.name: strategy for node, strategy in chosen.items()})
        assert problem.objective.at(choice) == pytest.approx(real.cost, rel=1e-9)
        assert real.cost >= first.cost * (1 - 1e-9)
        for rank, rows in Ledger(Partition(graph, settings, chosen)).memory.items():
            time = rng.randrange(rows.shape[1])
            assert problem.memory(time, rank).at(choice) == rows[:, time].sum()


def test_a_convolutional_network_with_a_large_batch_gets_data_parallelism():
    layers = [nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()]
    net = nn.SequentialCell([*layers, nn.Dense(16 * 16 * 16, 10)])
    for rules in ("mindspore", "any"):
        plan = sp.plan(net, lazy(65536, 4, 16, 16), devices=8, rules=rules, **AUTO)
        assert plan.gap == 0
        for first, *others in plan.strategies.values():
            assert first == (8, *[1] * (len(first) - 1))
            assert all(count == 1 for counts in others for count in counts)


def test_a_wide_mlp_under_a_memory_limit_is_split_by_columns_and_then_by_rows():
    def plan(**options):
        net, x = WideMlp(2048, 32768), lazy(512, 2048)
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        options |= {"dataset_strategy": "full_batch", **AUTO}
        return sp.plan(net, x, devices=8, optimizer=optimizer, **options)

    assert sp.plan(WideMlp(2048, 32768), lazy(512, 2048), devices=8).memory > 1e9
    assert plan(memory_limit="300MB").strategies == {
        "fc1": ((1, 1), (1, 8)),
        "relu": ((1, 8),),
        "fc2": ((1, 8), (8, 1)),
    }


def test_a_memory_limit_trades_time_for_memory_to_the_byte(capfd):
    def plan(**options):
        net = WideMlp(4096, 4096)
        optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
        options |= {"cluster": sp.Cluster(intra_node_bandwidth=1e8), "dataset_strategy": "as_used"}
        return sp.plan(net, lazy(512, 4096), devices=8, optimizer=optimizer, **AUTO, **options)

    free = plan()
    assert plan(memory_limit=free.memory).strategies == free.strategies
    tight = plan(memory_limit=free.memory - 1)
    assert tight.memory < free.memory
    assert tight.cost > free.cost
    assert capfd.readouterr() == ("", "")


def test_a_narrow_resnet_is_no_worse_than_data_parallelism():
    net, x = ResNet50(16, width=8, blocks=(2, 1, 1, 1)), lazy(256, 3, 64, 64)
    searched, plain = sp.plan(net, x, devices=8, **AUTO), sp.plan(net, x, devices=8)
    assert searched.gap == 0
    assert plain.gap is None
    assert searched.cost <= plain.cost


def test_given_strategies_stay_and_propagation_spreads_them():
    net, x = Mlp(middle=((2, 4),)), normal(8, 16)
    options = {"dataset_strategy": "as_used", "search_mode": "sharding_propagation", **AUTO}
    plan = sp.plan(net, x, devices=8, **options)
    assert plan.strategies == {"fc1": ((2, 1), (1, 4)), "relu": ((2, 4),), "fc2": ((2, 4), (4, 1))}
    assert {event.kind for event in plan.collectives} == {"all_reduce"}


def test_recursive_programming_is_the_exact_search_too():
    plans = [
        sp.plan(Mlp(), normal(8, 16), devices=8, cluster=SLOW, search_mode=mode, **AUTO)
        for mode in ("dynamic_programming", "recursive_programming")
    ]
    assert plans[0].strategies == plans[1].strategies


@pytest.mark.parametrize("rules", ["mindspore", "any"])
def test_fully_use_devices_rules_out_repeated_calculation(rules):
    def strategy(full):
        options = {"dataset_strategy": "as_used", "fully_use_devices": full, "split": "even"}
        return sp.plan(ops.ReLU(), normal(4, 3), devices=8, rules=rules, **options, **AUTO)

    assert [*strategy(True).strategies.values()] == [((1, 1),)]
    assert [*strategy(False).strategies.values()] == [((4, 1),)]


def test_at_the_time_limit_the_gap_covers_the_optimum():
    def plan(**options):
        net, x = Branches(2), normal(8, 16)
        return sp.plan(net, x, devices=8, rules="any", cluster=SLOW, **AUTO, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        best = plan(time_limit=None)
    with pytest.warns(UserWarning, match=r"stopped at time_limit=1e-09 s.* up to \d+\.\d%"):
        hurried = plan(time_limit=1e-9)
    assert 0 < hurried.gap < 1
    assert hurried.cost * (1 - hurried.gap) <= best.cost <= hurried.cost * (1 + 1e-9)


def test_given_strategies_that_do_not_fit_are_refused_with_their_need():
    needed = sp.plan(Mlp(), normal(8, 16), devices=8).memory
    assert sp.plan(Mlp(), normal(8, 16), devices=8, memory_limit=needed).memory == needed
    with pytest.raises(sp.StrategyError, match=rf"does not fit in 1 kB .*\({needed} bytes\)"):
        sp.plan(Mlp(), normal(8, 16), devices=8, memory_limit="1kB")


def test_mindspores_memory_capacity_is_the_memory_limit():
    context.set_auto_parallel_context(device_num=8)
    parallel.set_cost_model_context(device_memory_capacity=100.0, costmodel_beta=60)
    try:
        parallel.reset_algo_parameters()
        assert parallel.get_cost_model_context("costmodel_beta") == 60
        with pytest.raises(sp.StrategyError, match="No plan fits in 100 B"):
            sp.plan(Mlp(), normal(8, 16), **AUTO)
    finally:
        parallel.reset_cost_model_context()
    assert sp.plan(Mlp(), normal(8, 16), **AUTO).memory > 100


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fully_used": True}, ValueError, "no algorithm parameter 'fully_used'"),
        ({"fully_use_devices": 0}, TypeError, "must be of type bool"),
        ({"tensor_slice_align_enable": True}, sp.Unsupported, "tensor_slice_align_enable"),
    ],
)
def test_a_bad_algorithm_parameter_changes_nothing(options, error, message):
    with pytest.raises(error, match=message):
        parallel.set_algo_parameters(enable_algo_approxi=True, **options)
    assert parallel.get_algo_parameters("enable_algo_approxi") is False


@pytest.mark.parametrize("links", [{"intra_node_latency": 10}, {"intra_node_bandwidth": 1}])
def test_propagation_redistributes_nothing_needless_however_slow_the_reductions(links):
    options = {"dataset_strategy": "as_used", "search_mode": "sharding_propagation", **AUTO}
    options |= {"fully_use_devices": False, "cluster": sp.Cluster(**links)}
    plan = sp.plan(Mlp(middle=((2, 4),)), normal(8, 16), devices=8, **options)
    assert {event.kind for event in plan.collectives} == {"all_reduce"}


def test_a_time_limit_under_mpi_is_refused():
    with pytest.raises(sp.Unsupported, match="time_limit is not supported with bus='mpi'"):
        sp.plan(Mlp(), normal(8, 16), devices=8, bus="mpi", time_limit=5, **AUTO)
