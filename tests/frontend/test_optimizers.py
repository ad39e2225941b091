"""Optimizers against their formulas in NumPy, and sharded against unsharded."""

import math

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops

RNG = np.random.default_rng(0)
START, X = RNG.normal(size=(8, 16)), RNG.normal(size=(8, 16))


class Bowl(nn.Cell):
    """Half the squared distance from the input, so the gradient is `w - x`."""

    def __init__(self, name="w", start=START, strategy=((2, 2), (2, 2))):
        super().__init__()
        self.w = Parameter(Tensor(start), name)
        self.sub = ops.Sub().shard(strategy)

    def construct(self, x):
        gap = self.sub(self.w, x)
        return gap * gap / 2


def trained(make, steps=4, net=None):
    net = net or Bowl()
    run = sp.simulate(net, X, devices=8, optimizer=make(net.trainable_params()), steps=steps)
    return run.params[net.w.name].full()


def descended(change, steps=4):
    """`change(w, g, t, state)` is what update t, from 1, subtracts."""
    w, state = START, {}
    for t in range(1, steps + 1):
        w = w - change(w, w - X, t, state)
    return w


def moments(g, state, beta1=0.9, beta2=0.999):
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    return m, v


def adam_nesterov(w, g, t, state):
    g = g / 4 + 0.1 * w
    m, v = moments(g, state)
    rate = 0.05 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return rate * (0.9 * m + 0.1 * g) / (np.sqrt(v) + 1e-3)


def adam_weight_decay(w, g, t, state):
    m, v = moments(g, state)
    return 0.05 * (m / (np.sqrt(v) + 1e-6) + 0.1 * w)


def lamb(w, g, t, state):
    m, v = moments(g, state)
    u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.1 * w
    return 0.05 * np.linalg.norm(w) / np.linalg.norm(u) * u


def sgd(w, g, t, state):
    g = g + 0.1 * w
    state["v"] = g if t == 1 else 0.9 * state["v"] + 0.75 * g
    return 0.05 * state["v"]


def lars(w, g, t, state):
    g, size = g / 2, np.linalg.norm(w)
    trust = 0.001 * size / (np.linalg.norm(g) + 0.1 * size + 1e-5)
    state["v"] = 0.9 * state.get("v", 0) + min(trust / 0.05, 1) * (g + 0.1 * w)
    return 0.05 * state["v"]


def ftrl(w, g, t, state):
    old = state.get("n", 0.1)
    n = state["n"] = old + g * g
    z = state["z"] = state.get("z", 0) + g - (np.sqrt(n) - np.sqrt(old)) / 0.5 * w
    return w - np.where(np.abs(z) > 1, (np.sign(z) - z) / (np.sqrt(n) / 0.5 + 0.4), 0)


def adafactor(w, g, t, state):
    fresh, square = t**-0.8, g * g + 1e-30
    rows = state["r"] = (1 - fresh) * state.get("r", 0) + fresh * square.mean(1)
    columns = state["c"] = (1 - fresh) * state.get("c", 0) + fresh * square.mean(0)
    u = g / np.sqrt(np.outer(rows, columns) / rows.mean())
    rate = 0.01 * np.sqrt(np.mean(w * w))
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * rate * u / max(1, np.sqrt(np.mean(u * u)))
    return state["m"] + 0.1 * rate * w


def clipped(w, g, t, state):
    return 0.5 * g / 2 * min(1, 5 / np.linalg.norm(g / 2))


def accumulated(w, g, t, state):
    state["sum"] = state.get("sum", 0) + g
    return [0.5, 0.25][t // 2 - 1] * state.pop("sum") / 2 if t % 2 == 0 else 0


def centralised(w, g, t, state):
    return 0.1 * (g - g.mean(1, keepdims=True))


CASES = {
    adam_nesterov: lambda p: nn.Adam(
        p, 0.05, eps=1e-3, use_nesterov=True, weight_decay=0.1, loss_scale=4
    ),
    adam_weight_decay: lambda p: nn.AdamWeightDecay(p, 0.05, weight_decay=0.1),
    lamb: lambda p: nn.Lamb(p, 0.05, weight_decay=0.1),
    sgd: lambda p: nn.SGD(p, 0.05, 0.9, 0.25, 0.1),
    lars: lambda p: nn.LARS(nn.Momentum(p, 0.05, 0.9, 0.1, 2.0), use_clip=True),
    ftrl: lambda p: nn.FTRL(p, learning_rate=0.5, l1=1.0, l2=0.2),
    adafactor: lambda p: nn.AdaFactor(p, weight_decay=0.1),
    clipped: lambda p: nn.ClippedOptimizer(nn.SGD(p, 0.5, loss_scale=2), 5),
    accumulated: lambda p: nn.AccumulatingOptimizer(nn.SGD(p, [0.5, 0.25]), 2),
    centralised: lambda p: nn.Momentum([{"params": p, "grad_centralization": True}], 0.1, 0.0),
}
every_optimizer = pytest.mark.parametrize("formula", CASES, ids=lambda formula: formula.__name__)


@every_optimizer
def test_updates_follow_the_formula(formula):
    np.testing.assert_allclose(trained(CASES[formula]), descended(formula), rtol=0, atol=1e-12)


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "precision"), [("f8", "float64"), ("f4", "native")], ids=["float64", "float32"]
)
def test_sharded_updates_equal_unsharded_ones(formula, dtype, precision):
    net = Bowl(start=START.astype(dtype))
    assert sp.check(
        net,
        X.astype(dtype),
        devices=8,
        optimizer=CASES[formula](net.trainable_params()),
        steps=3,
        precision=precision,
        enable_parallel_optimizer=True,
        parallel_optimizer_threshold=0,
    )


SCHEDULES = {
    "list": (lambda: [0.1, 0.3, 0.2, 0.4], lambda s: [0.1, 0.3, 0.2, 0.4][s]),
    "tensor": (lambda: Tensor([0.5, 0.25, 0.125, 0.5]), lambda s: [0.5, 0.25, 0.125, 0.5][s]),
    "exponential": (lambda: nn.ExponentialDecayLR(0.3, 0.5, 2), lambda s: 0.3 * 0.5 ** (s / 2)),
    "stair": (lambda: nn.ExponentialDecayLR(0.3, 0.5, 2, True), lambda s: 0.3 * 0.5 ** (s // 2)),
    "natural": (lambda: nn.NaturalExpDecayLR(0.3, 0.5, 2), lambda s: 0.3 * math.exp(-s / 2)),
    "inverse": (lambda: nn.InverseDecayLR(0.3, 0.5, 2), lambda s: 0.3 / (1 + s / 4)),
    "cosine": (lambda: nn.CosineDecayLR(0.1, 0.3, 2), lambda s: [0.3, 0.2, 0.1, 0.1][s]),
    "polynomial": (
        lambda: nn.PolynomialDecayLR(0.5, 0.1, 2, 2.0),
        lambda s: [0.5, 0.2, 0.1, 0.1][s],
    ),
    "renewed": (
        lambda: nn.PolynomialDecayLR(0.5, 0.1, 2, 1.0, True),
        lambda s: [0.5, 0.3, 0.1, 0.2][s],
    ),
    "warm-up": (lambda: nn.WarmUpLR(0.4, 2), lambda s: [0, 0.2, 0.4, 0.4][s]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_learning_rate_follows_its_schedule(name):
    schedule, rate = SCHEDULES[name]
    expected = descended(lambda w, g, t, _: rate(t - 1) * g)
    np.testing.assert_allclose(trained(lambda p: nn.Momentum(p, schedule(), 0.0)), expected)


def test_an_update_past_the_list_of_rates_is_an_error():
    with pytest.raises(ValueError, match="2 entries, and none for update 3"):
        trained(lambda p: nn.SGD(p, [0.1, 0.2]), steps=3)


def test_weight_decay_can_follow_a_schedule():
    expected = descended(lambda w, g, t, _: 0.1 * (g + (t - 1) / 8 * w))
    found = trained(lambda p: nn.SGD(p, weight_decay=nn.WarmUpLR(1.0, 8)))
    np.testing.assert_allclose(found, expected)


def test_each_group_has_its_own_rate_and_decay():
    first, second = Bowl("a"), Bowl("gamma")
    groups = [
        {"params": [first.w], "lr": 0.5},
        {"params": [second.w], "weight_decay": 0.25},
        {"order_params": [second.w, first.w]},
    ]
    optimizer = nn.Momentum(groups, 0.125, 0.0)
    assert [p.name for p in optimizer.parameters] == ["gamma", "a"]
    assert float(optimizer.get_lr_parameter(first.w)) == 0.5
    run = sp.simulate(lambda x: first(x) + second(x), X, devices=8, optimizer=optimizer)
    np.testing.assert_allclose(run.params["a"].full(), START - (START - X) / 2)
    np.testing.assert_allclose(run.params["gamma"].full(), START - (1.25 * START - X) / 8)


def test_without_groups_gamma_is_not_decayed():
    def make(parameters):
        return nn.AdamWeightDecay(parameters, 0.05, weight_decay=0.1)

    plain = trained(lambda p: nn.AdamWeightDecay(p, 0.05))
    np.testing.assert_array_equal(trained(make, net=Bowl("gamma")), plain)


def test_a_subclass_can_be_written_as_in_mindspore():
    class Plain(nn.Optimizer):
        def construct(self, gradients):
            gradients, rate = self.scale_grad(self.decay_weight(gradients)), self.get_lr()
            for parameter, gradient in zip(self.parameters, gradients):
                ops.AssignSub()(parameter, rate * gradient)

    expected = descended(lambda w, g, t, _: t / 10 * (g / 4 + 0.5 * w))
    np.testing.assert_allclose(trained(lambda p: Plain([0.1, 0.2, 0.3, 0.4], p, 0.5, 4)), expected)


class Lookup(nn.Cell):
    def __init__(self, gather):
        super().__init__()
        self.w, self.gather = Parameter(Tensor(START)), gather.shard(((4, 1), (2, 1)))

    def construct(self, rows):
        return self.gather(self.w, rows, 0)


@pytest.mark.parametrize("optimizer", [nn.LazyAdam, nn.FTRL])
@pytest.mark.parametrize("gather", [ops.SparseGatherV2, ops.Gather])
def test_a_lazy_optimizer_leaves_the_rows_that_a_sparse_lookup_skips(optimizer, gather):
    net = nn.GradAccumulationCell(Lookup(gather()), 2)
    first, second = np.array([[0], [1], [2], [3]]), np.array([[2], [3], [6], [6]])
    options = {"devices": 8, "optimizer": optimizer(net.trainable_params(), learning_rate=0.1)}
    simulation = sp.Simulation(net, first, **options)
    before, after = (simulation.step(rows).params["w"].full() for rows in (first, second))
    changed = np.flatnonzero((before != after).any(1)).tolist()
    lazy = gather is ops.SparseGatherV2
    assert changed == ([2, 3, 6] if lazy or optimizer is nn.FTRL else [0, 1, 2, 3, 6])
    assert (after[7] == START[7]).all() == (lazy or optimizer is nn.LazyAdam)
    assert sp.check(net, first, steps=2, **options)


def test_a_layer_wise_norm_over_slices_is_a_hazard():
    for strategy, expected in ((((2, 2), (2, 2)), True), (((1, 1), (1, 1)), False)):
        net = Bowl(strategy=strategy)
        plan = sp.plan(net, X, devices=8, optimizer=nn.Lamb(net.trainable_params(), 0.1))
        assert any(hazard.kind == "slice_norm" for hazard in plan.hazards) == expected


def test_clipping_takes_the_norm_of_all_tensors_together():
    tensors = (Tensor([3.0, 0.0]), Tensor([[4.0]], sp.float16))
    first, second = ops.clip_by_global_norm(tensors, 2.5)
    assert (first.asnumpy().tolist(), second.asnumpy().tolist()) == ([1.5, 0], [[2]])
    assert second.dtype == sp.float16
    assert ops.clip_by_global_norm(tensors, 6)[0].asnumpy().tolist() == [3, 0]
    rows = nn.ClipByNorm(1)(Tensor([[3.0, 4.0], [0.5, 0.0]]), 1.0)
    np.testing.assert_allclose(rows.asnumpy(), [[0.6, 0.8], [0.5, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: nn.Adam(p, -0.1), ValueError, "learning_rate must be at least 0"),
        (lambda p: nn.Adam(p, "0.1"), TypeError, "learning_rate must be a number"),
        (lambda p: nn.Adam(p, []), ValueError, "is empty"),
        (lambda p: nn.Adam(p, beta2=1.0), ValueError, "beta2 must be above 0 and below 1"),
        (lambda p: nn.Adam(p + p), ValueError, "'w' more than once"),
        (lambda p: nn.SGD(p)((Tensor(X[0]),)), ValueError, r"but its gradient has \(16,\)"),
        (lambda p: nn.Adam([]), ValueError, "no parameters"),
        (lambda p: nn.Adam([{"params": p, "rate": 1}]), KeyError, "Group 0 has"),
        (lambda p: nn.Adam([{"params": p}, {"order_params": []}]), ValueError, "order_params"),
        (lambda p: nn.SGD(p, nesterov=True), ValueError, "needs a momentum"),
        (lambda p: nn.FTRL(p, learning_rate=[0.1]), ValueError, "one fixed learning rate"),
        (lambda p: nn.AdaFactor(p, 0.1), ValueError, "either a learning_rate or"),
        (lambda p: nn.ClippedOptimizer(p), TypeError, "wraps an optimizer"),
        (lambda p: nn.AccumulatingOptimizer(nn.SGD(p), 0), ValueError, "steps must be at least 1"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make(Bowl().trainable_params())
