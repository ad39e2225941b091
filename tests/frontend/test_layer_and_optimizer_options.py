"""Options that both runs of a check share, each against a formula written out here."""

import math

import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn
from tests.networks import normal


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_use_batch_statistics_overrides_the_mode(asked, training):
    x = normal(6, 3, dtype=np.float32)
    starts = {"gamma_init": 2.0, "beta_init": 3.0, "moving_mean_init": 1.0, "moving_var_init": 4.0}
    layer = nn.BatchNorm1d(3, 0.01, 0.75, use_batch_statistics=asked, **starts).set_train(training)
    of_batch = training if asked is None else asked
    mean, variance = (x.mean(0), x.var(0)) if of_batch else (1, 4)
    expected = 2 * (x - mean) / np.sqrt(variance + 0.01) + 3
    np.testing.assert_allclose(layer(Tensor(x)).asnumpy(), expected, atol=1e-5)
    np.testing.assert_allclose(layer.moving_mean.asnumpy(), 0.75 + mean / 4, atol=1e-6)


def test_a_batch_norm_that_is_not_affine_trains_nothing():
    assert nn.BatchNorm2d(3, affine=False).trainable_params() == []


def test_a_layer_norms_parameters_may_span_fewer_dimensions_than_its_statistics():
    x, gamma, beta = normal(2, 3, 4), normal(4, seed=1), normal(4, seed=2)
    layer = nn.LayerNorm((4,), 1, 2, Tensor(gamma), Tensor(beta), epsilon=0.01)
    unit = (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.01)
    found = layer(Tensor(x, np.float32)).asnumpy()
    np.testing.assert_allclose(found, unit * gamma + beta, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 16), (1,)), ((2, 16, 3, 2), (1, 2, 3)), ((2, 8), ()), ((16,), ())]
)
def test_centralisation_takes_out_each_filters_whole_mean(shape, axes):
    w, gradient = Parameter(np.zeros(shape), "w"), normal(*shape)
    nn.SGD([{"params": [w], "grad_centralization": True}], 1.0)((Tensor(gradient),))
    mean = gradient.mean(axes, keepdims=True) if axes else 0
    np.testing.assert_allclose(w.asnumpy(), mean - gradient, atol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [(nn.NaturalExpDecayLR, 0.3 * math.exp(-0.5 * 4)), (nn.InverseDecayLR, 0.3 / (1 + 0.5))],
)
def test_a_stair_holds_the_rate_for_a_period(schedule, rate):
    found = schedule(0.3, 0.5, 4, is_stair=True)(Tensor(7, sp.int32))
    assert found.asnumpy() == pytest.approx(rate)


@pytest.mark.parametrize(
    ("options", "rate", "scaled"),
    [
        ({"warmup_init": True}, lambda t: t / 1e6, True),
        ({"scale_parameter": False}, lambda t: 0.01, False),
        ({"learning_rate": 0.3, "relative_step": False}, lambda t: 0.3, True),
    ],
)
def test_adafactors_options_set_its_rate_its_memory_and_its_clipping(options, rate, scaled):
    expected, square = normal(5), 0
    w = Parameter(expected.copy(), "w")
    optimizer = nn.AdaFactor([w], clip_threshold=0.5, decay_rate=0.3, beta1=None, **options)
    for t in (1, 2):
        gradient = normal(5, seed=t)
        optimizer((Tensor(gradient),))
        square = square * (1 - t**-0.3) + gradient**2 * t**-0.3
        change = gradient / np.sqrt(square)
        change /= max(np.sqrt(np.mean(change**2)) / 0.5, 1)
        expected = expected - change * rate(t) * (np.sqrt(np.mean(expected**2)) if scaled else 1)
    np.testing.assert_allclose(w.asnumpy(), expected, rtol=1e-12)


@pytest.mark.parametrize("at_first", [False, True])
def test_a_simulation_notices_that_a_parameter_is_frozen_or_thawed(at_first):
    net = nn.Dense(4, 4)
    net.bias.requires_grad = at_first
    simulation = sp.Simulation(net, normal(8, 4, dtype=np.float32), devices=2)
    assert ("bias" in simulation.step().grads) == at_first
    net.bias.requires_grad = not at_first
    assert ("bias" in simulation.step().grads) != at_first
