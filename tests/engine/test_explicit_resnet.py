"""ResNet-50 with its backward pass written out trains as the Cell does."""

import gc
import tracemalloc

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn
from simparallel.engine import Session
from simparallel.models import ResNet50
from tests.engine.explicit_resnet import initialiser, trainer

RATE, MOMENTUM = 0.001, 0.9


def float64_model(**sizes):
    model = ResNet50(10, **sizes)
    for parameter in model.get_parameters():
        parameter._take(sp.Tensor(parameter.asnumpy(), np.float64))
    return model


def batches(count, size):
    rng = np.random.default_rng(0)
    return [
        (rng.normal(size=(8, 3, size, size)), rng.integers(10, size=8, dtype=np.int32))
        for _ in range(count)
    ]


def started(model, images, ways, devices=8):
    session = Session(devices)
    session.add_graph("init", initialiser(model))
    session.add_graph("train", trainer(model, images, RATE, MOMENTUM, ways))
    session.run_graph("init")
    return session


@pytest.mark.parametrize("ways", [(8, 1), (2, 4)])
def test_all_fifty_layers_reach_the_parameters_of_the_cell(ways):
    model, data = float64_model(width=4), batches(3, 64)
    session = started(model, data[0][0], ways)
    loss = nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    optimizer = nn.Momentum(model.trainable_params(), RATE, MOMENTUM)
    cell = sp.Simulation(lambda x, y: loss(model(x), y), *data[0], optimizer=optimizer)
    for batch in data:
        run, expected = session.run_graph("train", batch), cell.step(*batch)
        np.testing.assert_allclose(run.output.full(), expected.output.full(), rtol=1e-8)
    assert {event.phase for event in run.trace} >= {"forward", "backward"}
    assert session.variables.keys() >= {
        p.name for p in (*model.get_parameters(), *optimizer.moments)
    }
    for name, held in session.variables.items():
        right = expected.params[name].full()
        np.testing.assert_allclose(held.full(), right, rtol=0, atol=1e-7 * np.abs(right).max())


def test_the_written_out_step_passes_the_check():
    (batch,) = batches(1, 32)
    session = started(float64_model(width=4, blocks=(2, 1)), batch[0], (2, 4))
    assert session.check_graph("train", batch, steps=2)


def test_memory_stays_flat_over_200_steps():
    (batch,) = batches(1, 32)
    session = started(float64_model(width=4, blocks=(1,)), batch[0], (2, 1), devices=2)

    def held_after(steps):
        losses = [float(session.run_graph("train", batch).output.full()) for _ in range(steps)]
        gc.collect()
        return tracemalloc.get_traced_memory()[0], losses[-1]

    held_after(1)
    tracemalloc.start()
    try:
        (early, first), (late, last) = held_after(20), held_after(180)
    finally:
        tracemalloc.stop()
    assert last < first
    # Keeping even the smallest activation of each step would add 1.5 MB.
    assert late - early < 100_000
