"""ResNet-50 has the published form, and a reduced one passes the check however it is split."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn
from simparallel.models import ResNet50


def test_it_has_the_published_number_of_weights():
    # 25,557,032 with 1000 classes; one more class adds a row of 2048 and a bias.
    assert sum(p.size for p in ResNet50().trainable_params()) == 25_557_032 + 2049


@pytest.mark.parametrize("ways", [(8, 1), (2, 4), (1, 8)])
def test_every_convolution_of_the_whole_network_is_split_as_asked(ways):
    plan = sp.plan(ResNet50(ways=ways), sp.Tensor(shape=(32, 3, 224, 224)), devices=8)
    found = [strategy for name, strategy in plan.strategies.items() if name.endswith("conv2d")]
    assert len(found) == 53
    assert {(x[0], w[0] * w[1]) for x, w in found} == {ways}


@pytest.mark.parametrize(
    ("ways", "options"),
    [(None, {}), ((2, 4), {}), ((1, 8), {}), ((2, 3), {"devices": 6, "rules": "any"})],
    ids=["data-parallel", "hybrid", "channels", "uneven"],
)
def test_a_reduced_network_passes_the_check(ways, options):
    rng, model = np.random.default_rng(0), ResNet50(10, ways=ways, width=8, blocks=(2, 1, 1, 1))
    net = nn.WithLossCell(model, nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
    batch = rng.standard_normal((8, 3, 40, 40), np.float32), rng.integers(10, size=8)
    optimizer = nn.Momentum(model.trainable_params(), 0.001, 0.9)
    assert sp.check(net, *batch, optimizer=optimizer, steps=2, **{"devices": 8, **options})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"ways": 8}, "must be a pair"), ({"ways": (0, 8)}, "positive"), ({"blocks": ()}, "positive")],
)
def test_bad_sizes_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ResNet50(**arguments)
