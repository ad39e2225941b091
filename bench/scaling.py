"""What ten times the batch, the layers or the ranks costs. More than 12 times is a failure."""

from __future__ import annotations

import statistics
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import simparallel as sp
from bench import problems, with_simparallel
from bench.measure import seconds
from simparallel import nn
from simparallel.models import GPT, ResNet50

_MOST, _ROUNDS = 12, 5
_GROWN = {"batch": (10, 1, 1), "layers": (1, 10, 1), "ranks": (1, 1, 10)}
Action = Callable[[], Any]


def _perceptron(call: str, batch: int, layers: int, ranks: int) -> Action:
    problem = problems.perceptron(8 * ranks, 4000 * batch, 4 * layers)
    if call == "check":
        return partial(with_simparallel.check, problem)
    return with_simparallel.Simulated(problem).step


def _resnet(call: str, batch: int, layers: int, ranks: int) -> Action:
    model = ResNet50(ways=(ranks, 4), width=16, blocks=(layers,) * 4)
    images = np.random.default_rng(0).standard_normal((10 * batch, 3, 96, 96), np.float32)
    return _action(call, model, images, devices=4 * ranks)


def _gpt(call: str, batch: int, layers: int, ranks: int) -> Action:
    model = GPT(512, 64, layers, 128, 4, data=ranks, tensor=4)
    text = np.random.default_rng(0).integers(512, size=(2, 10 * batch, 64), dtype=np.int32)
    return _action(call, model, *text, **model.options)


def _action(call: str, model: Any, *inputs: Any, **options: Any) -> Action:
    options["optimizer"] = nn.Momentum(model.trainable_params(), 1e-6, problems.MOMENTUM)
    if call == "step":
        return sp.Simulation(model, *inputs, **options).step
    return partial(getattr(sp, call), model, *inputs, **options)


def _chain(call: str, batch: int, layers: int, ranks: int) -> Action:
    def chain(x: Any) -> Any:
        for _ in range(500 * layers):
            x = -x
        return x

    x = np.random.default_rng(0).standard_normal((80 * batch, 8))
    return partial(getattr(sp, call), chain, x, devices=8 * ranks, input_grads=True)


def _times(makers: list[Callable[[], Action]]) -> list[float]:
    """The median seconds of each call. They take turns, since the machine's speed drifts."""
    actions = [make() for make in makers]
    rounds = [list(map(seconds, actions)) for _ in range(1 + _ROUNDS)]
    return list(map(statistics.median, zip(*rounds[1:])))


def _peak(make: Callable[[], Action]) -> int:
    """The most bytes held while a call is built and made twice."""
    tracemalloc.start()
    action = make()
    action()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _rows() -> Iterator[tuple[str, list[float]]]:
    cases = [(_perceptron, "step"), (_perceptron, "check"), (_resnet, "step"), (_resnet, "plan")]
    cases += [(_gpt, "step"), (_gpt, "check"), (_chain, "simulate"), (_chain, "check")]
    for network, call in cases:
        makers: list[Callable[[], Action]] = [
            partial(network, call, *by) for by in [(1, 1, 1), *_GROWN.values()]
        ]
        base, *grown = zip(_times(makers), map(_peak, makers))
        ratios = [after / before for cost in grown for after, before in zip(cost, base)]
        yield f"{network.__name__[1:]}, {call}", ratios


def main() -> int:
    print("| Network |", *[f"10x {name}: time | memory |" for name in _GROWN], flush=True)
    worst = 0.0
    for name, ratios in _rows():
        print(f"| {name} | {' | '.join(f'{ratio:.1f}' for ratio in ratios)} |", flush=True)
        worst = max(worst, *ratios)
    return int(worst > _MOST)


if __name__ == "__main__":
    sys.exit(main())
