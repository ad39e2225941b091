"""Time a `jit` step of the tutorials' MNIST network beside `Simulation.step` of the same step.

The exit status is 2 if it costs more than 1.2 times as much.
"""

from __future__ import annotations

import importlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import simparallel as sp
from simparallel import compat

TARGET, RANKS, BATCH, ROUNDS = 1.2, 8, 32, 200


def trainer(ms: Any) -> tuple[Any, Any]:
    ms.set_seed(0)
    nn = ms.nn
    layers = [nn.Dense(784, 512), nn.ReLU(), nn.Dense(512, 512), nn.ReLU(), nn.Dense(512, 10)]
    layers[0].matmul.shard(((2, 4), (1, 4)))
    layers[2].matmul.shard(((1, 8), (1, 8)))
    net = nn.WithLossCell(nn.SequentialCell([nn.Flatten(), *layers]), nn.CrossEntropyLoss())
    return net, nn.SGD(net.trainable_params(), 0.01)


def cpu_seconds(step: Callable[[], Any]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def main() -> int:
    compat.install()
    ms = importlib.import_module("mindspore")
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=RANKS)
    rng = np.random.default_rng(0)
    own = rng.normal(size=(BATCH, 1, 28, 28)).astype(np.float32), rng.integers(10, size=BATCH)
    whole, own = [np.concatenate([x] * RANKS) for x in own], [*map(ms.Tensor, own)]
    net, optimizer = trainer(ms)
    gradient = ms.value_and_grad(net, None, optimizer.parameters)

    @ms.jit
    def train_step(x: Any, y: Any) -> Any:
        loss, gradients = gradient(x, y)
        optimizer(gradients)
        return loss

    other, its_optimizer = trainer(ms)
    simulation = sp.Simulation(other, *whole, optimizer=its_optimizer)
    steps = (lambda: train_step(*own), lambda: simulation.step(*whole))
    rounds = [[cpu_seconds(step) for step in steps] for _ in range(ROUNDS)]
    np.testing.assert_allclose(steps[0]().asnumpy(), steps[1]().output.full(), rtol=1e-4)
    jit, plain = map(statistics.median, zip(*rounds))
    print(f"jit {jit * 1e3:.2f} ms, Simulation.step {plain * 1e3:.2f} ms: {jit / plain:.2f} times")
    return 2 if jit > TARGET * plain else 0


if __name__ == "__main__":
    sys.exit(main())
