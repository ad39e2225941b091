import copy
import pickle

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, context, nn, ops
from tests.networks import Mlp, megatron, normal

X = normal(8, 16)


def by_hand(x, w1, w2):
    """The Mlp's output, and the gradients of its sum."""
    hidden = np.maximum(x @ w1, 0)
    dy = np.ones((len(x), 8))
    dh = dy @ w2.T * (hidden > 0)
    return hidden @ w2, dh @ w1.T, x.T @ dh, hidden.T @ dy


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-12, atol=1e-12)


def test_simulate_gives_the_output_and_gradients_worked_by_hand():
    net = megatron()
    run = sp.simulate(net, X, devices=8, input_grads=True)
    y, dx, dw1, dw2 = by_hand(X, net.w1.asnumpy(), net.w2.asnumpy())
    close(run.output, y)
    close(run.input_grads[0], dx)
    close(run.grads["w1"], dw1)
    close(run.grads["w2"], dw2)
    close(run.output.shard(5), y[4:])
    close(run.grads["w1"].shard(5), dw1[:, 8:16])


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_follows_its_formula(nesterov):
    net = megatron()
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9, 0.1, 4.0, nesterov)
    run = sp.simulate(net, X, devices=8, optimizer=optimizer, steps=3)
    weights, velocities = [net.w1.asnumpy(), net.w2.asnumpy()], [0, 0]
    for _ in range(3):
        steps = [g / 4 + 0.1 * w for g, w in zip(by_hand(X, *weights)[2:], weights)]
        velocities = [0.9 * v + g for v, g in zip(velocities, steps)]
        changes = [g + 0.9 * v if nesterov else v for v, g in zip(velocities, steps)]
        weights = [w - 0.01 * change for w, change in zip(weights, changes)]
    close(run.params["w1"], weights[0])
    close(run.params["w2"], weights[1])
    close(run.params["moments.w2"], velocities[1])


def test_the_trace_names_each_collective_and_its_cause():
    net = megatron()
    run = sp.simulate(net, X, devices=8)
    forward = [event for event in run.trace if event.phase == "forward"]
    quads = ((0, 1, 2, 3), (4, 5, 6, 7))
    assert [(e.kind, e.operator, e.groups) for e in forward] == [
        ("all_gather", "fc1", quads),
        ("all_reduce", "fc2", quads),
    ]
    # Each of 8 ranks lacks 3 rows of 16; a ring moves 2 * 3 blocks of 4 x 8 in each of 2 groups.
    assert [event.bytes for event in forward] == [8 * 3 * 16 * 8, 2 * 6 * 4 * 8 * 8]
    pairs = ((0, 4), (1, 5), (2, 6), (3, 7))
    assert [e.groups for e in run.trace if e.phase == "backward"] == [pairs, pairs]
    assert sp.plan(net, X, devices=8).collectives == run.trace


@pytest.mark.parametrize("mode", ["data_parallel", "semi_auto_parallel", "auto_parallel"])
def test_every_sharding_mode_trains_and_is_checked(mode):
    net = Mlp()
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
    report = sp.check(net, X, devices=4, mode=mode, optimizer=optimizer, steps=2)
    assert (report.verdict, report.steps, report.plan.devices) == ("checked", 2, 4)


def test_stand_alone_mode_is_checked_only_if_one_rank_was_asked_for():
    assert sp.check(Mlp(), X, mode="stand_alone")
    with pytest.raises(sp.Inconclusive, match="ran on 1 of the 4 ranks"):
        sp.check(Mlp(), X, devices=4, mode="stand_alone")


def copied(item):
    return pickle.loads(pickle.dumps(item))


def test_a_report_pickles_with_all_that_its_plan_says(tmp_path):
    net = megatron()
    report = sp.check(lambda x: net(x), X, devices=8)
    twin = copied(copied(report))
    assert twin and str(twin) == str(report) and twin.trace == report.trace
    for name in ("devices", "strategies", "collectives", "cost", "memory", "gap", "hazards"):
        assert getattr(twin.plan, name) == getattr(report.plan, name)
    assert sp.explain(twin.plan).html() == sp.explain(report.plan).html()
    twin.plan.save_strategies(tmp_path / "s.json")
    again = sp.plan(net, X, devices=8, strategies=tmp_path / "s.json")
    assert again.strategies == twin.plan.strategies


def test_a_run_pickles_with_its_shards():
    net = megatron()
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
    run = sp.Simulation(net, X, devices=8, optimizer=optimizer, input_grads=True).step()
    twin = copied(run)
    assert (twin.trace, twin.hazards) == (run.trace, run.hazards)

    def arrays(run):
        return [run.output, *run.grads.values(), *run.params.values(), *run.input_grads]

    for found, original in zip(arrays(twin), arrays(run), strict=True):
        assert found.layout == original.layout
        np.testing.assert_array_equal(found.shards, original.shards)


def test_an_inconclusive_check_pickles_with_its_report():
    with pytest.raises(sp.Inconclusive) as caught:
        sp.check(lambda x: x * 0.0, X, devices=2)
    assert copied(caught.value).report.reason == str(caught.value)


def test_the_calls_change_neither_the_network_the_inputs_nor_the_context():
    net, x = megatron(), X.copy()
    before = net.w1.asnumpy()
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    sp.simulate(net, x, devices=8, optimizer=optimizer, steps=2)
    sp.check(net, x, devices=8, optimizer=optimizer, steps=2, randomize=True)
    assert (net.w1.asnumpy() == before).all()
    assert not optimizer.moments[0].asnumpy().any()
    assert (x == X).all()
    assert x.flags.writeable
    assert not net.training
    assert context.get_auto_parallel_context("device_num") == 1


def test_a_simulation_takes_new_inputs_and_then_keeps_them():
    net, other = megatron(), normal(8, 16, seed=1)
    simulation = sp.Simulation(net, X, devices=8)
    first = simulation.step()
    expected = by_hand(other, net.w1.asnumpy(), net.w2.asnumpy())[0]
    close(simulation.step(other).output, expected)
    close(simulation.step().output, expected)
    close(first.output, by_hand(X, net.w1.asnumpy(), net.w2.asnumpy())[0])


def test_a_failed_step_leaves_the_parameters_as_they_were():
    net = nn.WithLossCell(Mlp(), nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
    labels = np.arange(8, dtype=np.int32)
    options = {"devices": 4, "optimizer": nn.Momentum(net.trainable_params(), 0.1, 0.9)}
    simulation = sp.Simulation(net, X, labels, **options)
    simulation.step()
    with pytest.raises(ValueError, match="label 8 is outside"):
        simulation.step(X, labels + 1)
    expected = sp.simulate(net, X, labels, steps=2, **options).params["w1"].full()
    assert (simulation.step().params["w1"].full() == expected).all()


def test_results_repeat_bit_for_bit_on_any_thread_count(monkeypatch):
    def run(threads):
        monkeypatch.setenv("SIMPARALLEL_THREADS", str(threads))
        result = sp.simulate(megatron(dtype=np.float32), x, devices=8)
        return [array.full().tobytes() for array in (result.output, *result.grads.values())]

    x = normal(1 << 15, 16, dtype=np.float32)
    assert run(1) == run(2) == run(5)


def test_float16_is_really_rounded():
    run = sp.simulate(lambda x: x + 1, np.array([2048, 1], np.float16), devices=2)
    assert run.output.dtype == np.float16
    assert run.output.full().tolist() == [2048, 2]


def test_a_python_if_follows_the_data_from_step_to_step():
    class Branch(nn.Cell):
        def construct(self, x, flag):
            return x * 2 if flag else x * 3

    simulation = sp.Simulation(Branch(), X, np.array(True), devices=2)
    close(simulation.step().output, X * 2)
    close(simulation.step(X, np.array(False)).output, X * 3)


def test_a_python_if_sees_the_ranks_own_rounding():
    def net(x, small):
        lost = small + 2048 - 2048  # 0 in float16, and 1 in float64
        y = x * 2 if lost else x * 3
        return y * 5 if lost else y * 7

    close(sp.simulate(net, X, np.float16(1), devices=2).output, X * 21)


def test_a_plan_allocates_nothing_and_a_run_that_cannot_fit_is_refused():
    weight = Parameter(sp.initializer("normal", (1 << 22, 1 << 22)), "weight")
    x = Tensor(shape=(8, 1 << 22), dtype=sp.float32)
    product = ops.MatMul().shard(((1, 1), (1, 8)))
    assert sp.plan(lambda x: product(x, weight), x, devices=8).cost > 0
    with pytest.raises(sp.TooLarge, match=r"needs about \d+ TB"):
        sp.simulate(lambda x: product(x, weight), x, devices=8)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([normal(8, 15)], {}, ValueError, r"MatMul at networks.py:\d+ .*16 where 15"),
        ([X.astype(np.float32)], {}, TypeError, "one dtype"),
        ([X.astype(complex)], {}, sp.Unsupported, "complex128"),
        ([np.array([["a"]])], {}, TypeError, "floats, integers or booleans"),
        ([X[:0]], {}, ValueError, "empty"),
        ([X], {"devices": 0}, ValueError, "devices must be from 1"),
        ([X], {"devices": 2.0}, TypeError, "devices must be an int"),
        ([X], {"mode": "semi"}, ValueError, "mode must be one of"),
        ([X], {"rules": "jax"}, ValueError, "rules must be one of"),
        ([X], {"device": 8}, TypeError, "no option 'device'"),
        ([X], {"steps": 0}, ValueError, "steps"),
        ([X], {"optimizer": "sgd"}, TypeError, "optimizer must be"),
        ([X], {"devices": 2, "dataset_strategy": ((2,),)}, ValueError, "dataset_strategy"),
    ],
)
def test_bad_input_is_named(inputs, options, error, message):
    with pytest.raises(error, match=message):
        sp.simulate(Mlp(), *inputs, **options)


def test_a_step_on_inputs_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"takes \(float64\[8, 16\]\), not \(float64\[4, 16\]\)"):
        sp.Simulation(Mlp(), X).step(X[:4])


def test_no_error_passes_for_another():
    assert issubclass(sp.StrategyError, RuntimeError)
    assert issubclass(sp.Mismatch, AssertionError)
    assert not issubclass(sp.Unsupported, RuntimeError | AssertionError)
    with pytest.raises(sp.Unsupported, match="NoSuchOperator"):
        ops.NoSuchOperator()


def test_a_simulation_ignores_later_changes_to_its_inputs():
    w, x = sp.Parameter(np.full(2, 3.0), "w"), np.ones(2)
    simulation = sp.Simulation(lambda a: a * w, x)
    x[:] = 0
    assert simulation.step().output.full().tolist() == [3, 3]


@pytest.mark.parametrize("kind", [tuple, list])
def test_tensors_inside_an_input_are_refused(kind):
    with pytest.raises(sp.Unsupported, match="Pass each as its own input"):
        sp.check(lambda pair: pair[0] * pair[1], kind([sp.Tensor([1.0]), sp.Tensor([2.0])]))


@pytest.mark.parametrize("option", [{"seed": -1}, {"randomize": "no"}, {"input_grads": [0]}])
def test_a_bad_option_of_check_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        sp.check(lambda a: a * 2, np.ones(2), **option)


def test_an_optimizer_takes_a_list_of_gradients_of_any_shapes():
    a, b = sp.Parameter(np.zeros(2), "a"), sp.Parameter(np.zeros(3), "b")
    sp.nn.SGD([a, b], 1.0)([sp.Tensor(np.full(2, 0.1)), sp.Tensor(np.full(3, 0.2))])
    assert a.asnumpy().tolist() == [-0.1] * 2


def test_a_retrace_keeps_the_state_of_a_network_that_was_renamed():
    class Signed(sp.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = sp.Parameter(np.full(2, 3.0))

        def construct(self, a):
            return a * self.w if a.sum() > 0 else -a * self.w

    net = Signed()
    simulation = sp.Simulation(net, np.ones(2), optimizer=sp.nn.SGD([net.w], 1.0))
    simulation.step()
    sp.nn.SequentialCell(net)
    assert simulation.step(-np.ones(2)).output.full().tolist() == [2, 2]
    assert net.w.name == "0.w"


def test_an_upstream_gradient_is_not_the_users_input():
    x = np.random.default_rng(0).standard_normal((4, 4))  # along which this gradient vanishes
    assert sp.check(lambda a: sp.ops.clip_by_global_norm([a]), x, devices=2)


def test_a_cell_that_has_run_is_copied_without_its_plan():
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    net = nn.Dense(16, 4, Tensor(normal(4, 16), np.float32), has_bias=False).set_auto_parallel()
    net(Tensor(X, np.float32))
    assert "weight" in net.parameter_layout_dict
    twin = copy.deepcopy(net)
    assert twin.parameter_layout_dict == {}
    np.testing.assert_array_equal(twin.weight.asnumpy(), net.weight.asnumpy())
