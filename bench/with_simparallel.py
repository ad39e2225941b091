"""The workloads in simparallel, through its public calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import simparallel as sp
from bench.problems import EPSILON, GPT_SIZES, MOMENTUM, RATE, Arrays, Problem, named_state
from simparallel import nn, ops
from simparallel.models.gpt import GPT
from simparallel.models.resnet import ResNet50

Weights = dict[str, Any]


def _fresh(p: Problem, w: Weights, x: Any) -> Any:
    product = ops.MatMul().shard((p.ways("x", 2), p.ways("w1", 2)))(x, w["w1"])
    hidden = ops.ReLU().shard((p.ways("product", 2),))(product)
    y = ops.MatMul().shard((p.ways("hidden", 2), p.ways("w2", 2)))(hidden, w["w2"])
    return ops.ReduceSum().shard((p.ways("y", 2),))(y)


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return ops.SoftmaxCrossEntropyWithLogits()(logits, labels)[0].mean()


def _reshape(p: Problem, w: Weights, x: Any, labels: Any) -> Any:
    by_rows = ((p.ranks, 1),)
    product = ops.MatMul().shard((p.ways("flat", 2), p.ways("w", 2)), by_rows)
    return _cross_entropy(product(ops.ReLU()(x).reshape(len(x), -1), w["w"]), labels)


def _layernorm(p: Problem, w: Weights, x: Any, b: Any) -> Any:
    tiles, affine = p.ways("x", 4), p.ways("gamma", 3)
    multiply = ops.Mul().shard((tiles, tiles))
    normalise = ops.LayerNorm(2, 1, EPSILON).shard((p.ways("rows", 4), affine, affine))
    y = normalise(multiply(x, w["w"]), w["gamma"], w["beta"])[0]
    return ops.ReduceSum().shard((tiles,))(multiply(y, b))


def _mean_square(y: Any, ways: tuple[int, ...]) -> Any:
    return ops.ReduceMean().shard((ways,))(ops.Mul().shard((ways, ways))(y, y))


def _halo(p: Problem, w: Weights) -> Any:
    tiles = p.ways("x", 4)
    convolve = ops.Conv2D(w["w"].shape[0], 3, pad_mode="same").shard((tiles, (1, 1, 1, 1)))
    return _mean_square(convolve(w["x"], w["w"]), tiles)


def _perceptron(p: Problem, w: Weights, x: Any) -> Any:
    for layer, weight in enumerate(w.values()):
        x = (ops.ReLU()(x) if layer else x) @ weight
    return _mean_square(x, p.ways("x", 2))


_LOSSES: dict[str, Callable[..., Any]] = {
    "fresh": _fresh,
    "reshape": _reshape,
    "layernorm": _layernorm,
    "halo": _halo,
    "perceptron": _perceptron,
}


def _arguments(problem: Problem) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The network with its inputs, and the options."""
    network: Callable[..., Any]
    if problem.kind == "gpt":
        network = GPT(*GPT_SIZES, data=problem.mesh["a"], tensor=problem.mesh["b"])
        weights = {p.name: p.set_data(problem.weights[p.name]) for p in network.trainable_params()}
        optimizer = nn.Momentum(list(weights.values()), RATE, MOMENTUM)
        return (network, *problem.inputs.values()), {"optimizer": optimizer, **network.options}
    if problem.kind == "resnet50":
        model = ResNet50(ways=(problem.ranks, 1))
        weights = {p.name: p.set_data(problem.weights[p.name]) for p in model.trainable_params()}

        def network(*inputs: Any) -> Any:
            return _cross_entropy(model(inputs[0]), inputs[1])
    else:
        weights = {name: sp.Parameter(array, name) for name, array in problem.weights.items()}

        def network(*inputs: Any) -> Any:
            return _LOSSES[problem.kind](problem, weights, *inputs)

    return (network, *problem.inputs.values()), {
        "devices": problem.ranks,
        "optimizer": nn.Momentum(list(weights.values()), RATE, MOMENTUM),
        "dataset_strategy": "as_used",
        "enable_alltoall": True,
        "input_grads": False,
    }


def plan(problem: Problem) -> sp.Plan:
    arguments, options = _arguments(problem)
    return sp.plan(*arguments, **options)


def check(problem: Problem) -> sp.Report:
    """Build the network and check one step."""
    arguments, options = _arguments(problem)
    return sp.check(*arguments, **options)


class Simulated:
    """Steps a Simulation."""

    def __init__(self, problem: Problem) -> None:
        arguments, options = _arguments(problem)
        self._names = list(problem.weights)
        self._simulation = sp.Simulation(*arguments, **options)
        self._run: Any = None

    def step(self) -> None:
        self._run = self._simulation.step()

    def state(self) -> Arrays:
        held = self._run.params
        weights = {name: held[name] for name in self._names}
        velocities = {name: held[f"moments.{name}"] for name in self._names}
        return named_state(np.asarray(self._run.output), weights, velocities)
