"""A check cannot see a fault that both its runs share, so this code has references of its own."""

import math

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops

RNG = np.random.default_rng(3)
START, TARGET = RNG.normal(size=(2, 4, 16))


class Bowl(nn.Cell):
    """Its gradient is `w - x`."""

    def __init__(self, start=START):
        super().__init__()
        self.w = Parameter(start)

    def construct(self, x):
        return (self.w - x) * (self.w - x) / 2


def adam(w, g, t, s):
    s["m"] = 0.8 * s.get("m", 0) + 0.2 * g
    s["v"] = 0.9 * s.get("v", 0) + 0.1 * g**2
    return w - 0.1 * math.sqrt(1 - 0.9**t) / (1 - 0.8**t) * s["m"] / (np.sqrt(s["v"]) + 0.01)


def momentum(w, g, t, s):
    s["v"] = 0.5 * s.get("v", 0) + g
    return w - 0.1 * s["v"]


def nesterov(w, g, t, s):
    s["v"] = 0.5 * s.get("v", 0) + g
    return w - 0.1 * (g + 0.5 * s["v"])


def ftrl(w, g, t, s):
    before = s.get("n", 0.1)
    s["n"] = before + g**2
    s["z"] = s.get("z", 0) + g - (np.sqrt(s["n"]) - np.sqrt(before)) * w / 0.1
    return -s["z"] * 0.1 / np.sqrt(s["n"])


COUPLED = {
    "Adam": (lambda p, **k: nn.Adam(p, 0.1, 0.8, 0.9, 0.01, **k), adam),
    "LazyAdam": (lambda p, **k: nn.LazyAdam(p, 0.1, 0.8, 0.9, 0.01, **k), adam),
    "Momentum": (lambda p, **k: nn.Momentum(p, 0.1, 0.5, **k), momentum),
    "scheduled": (lambda p, **k: nn.Momentum(p, [0.1] * 5, 0.5, **k), momentum),
    "Nesterov": (lambda p, **k: nn.Momentum(p, 0.1, 0.5, use_nesterov=True, **k), nesterov),
    "SGD": (lambda p, **k: nn.SGD(p, 0.1, 0.5, nesterov=True, **k), nesterov),
    "FTRL": (lambda p, **k: nn.FTRL(p, learning_rate=0.1, **k), ftrl),
}


@pytest.mark.parametrize(("make", "update"), COUPLED.values(), ids=COUPLED)
@pytest.mark.parametrize("grouped", [False, True])
def test_decay_joins_the_unscaled_gradient_and_steps_count_from_1(make, update, grouped):
    net, w, state = Bowl(), START, {}
    if grouped:
        optimizer = make([{"params": [net.w], "weight_decay": 0.3}], loss_scale=8.0)
    else:
        optimizer = make([net.w], weight_decay=0.3, loss_scale=8.0)
    simulation = sp.Simulation(nn.TrainOneStepCell(net, optimizer, 8.0), TARGET, devices=2)
    for t in range(1, 6):
        w = update(w, w - TARGET + 0.3 * w, t, state)
        np.testing.assert_allclose(simulation.step().params["w"], w, rtol=0, atol=1e-12)


def test_a_step_that_overflows_moves_the_scale_and_is_not_counted():
    net, w, state = Bowl(), START, {}
    manager = nn.DynamicLossScaleUpdateCell(16.0, 4, 2)
    step = nn.TrainOneStepWithLossScaleCell(net, COUPLED["Adam"][0]([net.w]), manager)
    simulation = sp.Simulation(step, TARGET, devices=2)
    scale, clean, updates = 16, 0, 0
    for overflows in (False, False, True, False, True, True, True, False, False, False):
        run = simulation.step(TARGET * np.inf if overflows else TARGET)
        assert [x.full() for x in run.output[1:]] == [overflows, scale]
        if overflows:
            scale, clean = max(scale / 4, 1), 0
        else:
            updates, clean = updates + 1, clean + 1
            w = adam(w, w - TARGET, updates, state)
        if clean == 2:
            scale, clean = scale * 4, 0
        np.testing.assert_allclose(run.params["w"], w, rtol=0, atol=1e-12)


@pytest.mark.parametrize("count", [2, 3, 6])
@pytest.mark.parametrize("wrap", [nn.GradAccumulationCell, nn.MicroBatchInterleaved])
def test_a_micro_batch_is_a_run_of_consecutive_rows(wrap, count):
    x = RNG.normal(size=(12, 16))
    parts = x.reshape(count, -1, 16)
    net = Bowl(start := RNG.normal(size=parts.shape[1:]))
    run = sp.simulate(wrap(net, count), x, devices=2)
    np.testing.assert_allclose(run.output, ((start - parts) ** 2).sum(0) / 2, rtol=1e-12)
    np.testing.assert_allclose(run.grads["w"], (start - parts).sum(0), rtol=0, atol=1e-12)


def same_windows(x, taps, stride, dilation):
    """(n, c, rows, columns, taps, taps), with NaN for padding, whose odd one goes last."""
    for axis in (2, 3):
        size = x.shape[axis]
        count = math.ceil(size / stride)
        padding = max((count - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
        places = np.add.outer(np.arange(count) * stride, np.arange(taps) * dilation) - padding // 2
        padded = np.insert(x, size, np.nan, axis)
        x = np.take(padded, np.where((places >= 0) & (places < size), places, size), axis)
        x = np.moveaxis(x, axis + 1, -1)
    return x


@pytest.mark.parametrize("taps", [1, 2, 3, 4])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_same_padding_puts_the_odd_element_last(taps, stride):
    x, w = RNG.normal(size=(2, 2, 7, 6)), RNG.normal(size=(3, 2, taps, taps))
    for dilation in (1, 2):
        conv = ops.Conv2D(3, taps, pad_mode="same", stride=stride, dilation=dilation)
        windows = np.nan_to_num(same_windows(x, taps, stride, dilation))
        expected = np.einsum("ncijkl,ockl->noij", windows, w)
        np.testing.assert_allclose(conv(Tensor(x), Tensor(w)), expected, rtol=0, atol=1e-12)
    for pool, reduce in ((nn.MaxPool2d, np.nanmax), (nn.AvgPool2d, np.nanmean)):
        expected = reduce(same_windows(x, taps, stride, 1), (-2, -1))
        found = pool(taps, stride, "same")(Tensor(x))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda groups: nn.AdamWeightDecay(groups, 0.1), {"grad_centralization": True}),
        (nn.AdaFactor, {"grad_centralization": True}),
        (nn.AdaFactor, {"weight_decay": 0.5}),
    ],
)
def test_a_group_key_that_mindspore_ignores_changes_nothing(make, key):
    def stepped(given):
        w = Parameter(START, "w")
        make([{"params": [w], **given}])((Tensor(TARGET),))
        return w.asnumpy()

    np.testing.assert_array_equal(stepped(key), stepped({}))


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        (nn.WarmUpLR(0.1, 3), 0.2 / 3),
        (nn.ExponentialDecayLR(0.1, 0.25, 4), 0.05),
        (nn.NaturalExpDecayLR(0.1, 0.5, 4), 0.1 / math.e),
        (nn.InverseDecayLR(0.1, 2.0, 4), 0.05),
        (nn.CosineDecayLR(0.1, 0.5, 6), 0.4),
        (nn.PolynomialDecayLR(0.5, 0.1, 4, 2.0), 0.2),
    ],
)
def test_a_schedule_gives_float32(schedule, rate):
    found = schedule(Tensor(2, sp.int32))
    assert (found.dtype, found.asnumpy()) == (sp.float32, np.float32(rate))


@pytest.mark.parametrize(
    ("ends", "shape"), [((), (2, 60)), ((2,), (2, 3, 20)), ((0, -2), (24, 5)), ((3,), (2, 3, 4, 5))]
)
def test_flatten_merges_the_given_dimensions(ends, shape):
    assert nn.Flatten(*ends)(Tensor(np.ones((2, 3, 4, 5)))).shape == shape


def test_a_pools_argmax_counts_within_the_sample():
    x = Tensor(np.arange(16.0).reshape(2, 2, 2, 2))
    assert ops.MaxPoolWithArgmax(2, 2)(x)[1].asnumpy().ravel().tolist() == [3, 7, 3, 7]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_a_label_outside_the_classes_is_an_error(reduction):
    with pytest.raises((IndexError, ValueError), match="-1 is outside"):
        nn.SoftmaxCrossEntropyWithLogits(True, reduction)(Tensor(START[:2]), Tensor([0, -1]))
