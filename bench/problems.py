"""The seeded data of each workload. Every contestant trains the same arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import simparallel as sp
from simparallel.models.gpt import GPT
from simparallel.models.resnet import ResNet50

Arrays = dict[str, NDArray[Any]]
# For each leading dimension of a tensor, the letters of the mesh axes that split it.
Splits = tuple[str, ...]

RATE, MOMENTUM, EPSILON = 1e-3, 0.9, 1e-5
# The GPT's vocabulary, context, layers, width and heads.
GPT_SIZES = 4096, 256, 4, 384, 8


@dataclass(frozen=True)
class Problem:
    """A float32 training step with momentum. `kind` names its loss.

    `splits` holds the layouts of arrays and of named intermediate results; an array that it
    leaves out is replicated. `allowed` is the relative L2 error that float32 may cause in
    `steps` steps, 1 or 2. The second is the first to use momentum and recycled buffers.
    """

    kind: str
    mesh: dict[str, int]
    weights: Arrays
    inputs: Arrays
    splits: dict[str, Splits]
    allowed: float = 1e-3
    steps: int = 2

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())

    def ways(self, name: str, ndim: int) -> tuple[int, ...]:
        """A layout as one entry of a strategy."""
        counts = [1] * ndim
        for dim, axes in enumerate(self.splits[name]):
            for axis in axes:
                counts[dim] *= self.mesh[axis]
        return tuple(counts)


class Trainer(Protocol):
    """A contestant, made from a Problem."""

    def step(self) -> None: ...

    def state(self) -> Arrays:
        """The loss, each weight and each weight's velocity."""


def named_state(loss: Any, weights: Mapping[str, Any], velocities: Mapping[str, Any]) -> Arrays:
    found = {"loss": loss, **weights, **{f"velocity of {k}": v for k, v in velocities.items()}}
    return {name: np.array(array) for name, array in found.items()}


def distance(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """The largest relative L2 error of any tensor, or infinity if one is not finite.

    Softmax cancels the bias of attention's keys, so that holds only rounding. It is measured
    against the bias of the queries.
    """
    worst = 0.0
    for name, right in expected.items():
        scale = np.linalg.norm(expected[name.replace("key.bias", "query.bias")])
        error = float(np.linalg.norm(actual[name] - right) / max(scale, 1e-30))
        worst = max(worst, error if math.isfinite(error) else math.inf)
    return worst


def updated(names: Iterable[str], before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Whether each weight moved by its new velocity, to float32's rounding.

    A step moves a weight by less than `allowed`, so `distance` cannot tell.
    """
    for name in names:
        old, move = before[name].astype(float), RATE * after[f"velocity of {name}"].astype(float)
        rounding = 4 * np.finfo(np.float32).eps * (abs(old) + abs(move)) + 1e-37
        if not (abs(after[name] - (old - move)) <= rounding).all():
            return False
    return True


class _Data:
    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape: int, terms: int = 1) -> NDArray[Any]:
        """Normal values, scaled so that a sum of `terms` products stays near 1."""
        return self.rng.standard_normal(shape, np.float32) / np.float32(math.sqrt(terms))

    def labels(self, batch: int, classes: int) -> NDArray[Any]:
        chosen = self.rng.integers(classes, size=(batch, 1))
        return (chosen == np.arange(classes)).astype(np.float32)


def fresh() -> Iterator[Problem]:
    """Two small products on 8 ranks, in combinations of shapes and strategies that never recur."""
    data, seen = _Data(), set()
    cuts = list(itertools.combinations_with_replacement(range(4), 2))
    strategies = [("abc"[:low], "abc"[low:high], "abc"[high:]) for low, high in cuts]
    while True:
        m, k, h, n = map(int, 8 * data.rng.integers(1, 9, 4))
        one, two = (strategies[i] for i in data.rng.integers(len(strategies), size=2))
        if (key := (m, k, h, n, one, two)) in seen:
            continue
        seen.add(key)
        splits = {"x": one[:2], "w1": one[1:], "product": one[::2]}
        splits |= {"hidden": two[:2], "w2": two[1:], "y": two[::2]}
        weights = {"w1": data(k, h), "w2": data(h, n)}
        yield Problem("fresh", dict.fromkeys("abc", 2), weights, {"x": data(m, k)}, dict(splits))


def fresh_by_hand(problem: Problem) -> Arrays:
    """The state after one step of a `fresh` problem, in NumPy and float64."""
    x = problem.inputs["x"].astype(float)
    w1, w2 = (problem.weights[name].astype(float) for name in ("w1", "w2"))
    active = (x @ w1).clip(0)
    slopes = {
        "w1": x.T @ np.where(active > 0, w2.sum(1), 0),
        "w2": np.broadcast_to(active.sum(0)[:, None], w2.shape),
    }
    weights = {"w1": w1 - RATE * slopes["w1"], "w2": w2 - RATE * slopes["w2"]}
    return named_state(active.sum(0) @ w2.sum(1), weights, slopes)


def reshape(batch: int = 256) -> Problem:
    """Feature maps split by batch are flattened for a product that splits its contraction."""
    data, features = _Data(), 512 * 7 * 7
    inputs = {"x": data(batch, 512, 7, 7), "labels": data.labels(batch, 256)}
    splits: dict[str, Splits] = dict.fromkeys(["x", "labels", "w"], ("a",))
    weights = {"w": data(features, 256, terms=features)}
    return Problem("reshape", {"a": 8}, weights, inputs, splits | {"flat": ("", "a")})


def layernorm(batch: int = 128) -> Problem:
    """A normalisation between two products that split a dimension which it needs whole."""
    data, shape = _Data(), (batch, 64, 32, 16)
    weights = {"w": data(*shape), "gamma": data(*shape[1:]), "beta": data(*shape[1:])}
    splits: dict[str, Splits] = dict.fromkeys("xwb", ("a", "b", "c"))
    splits |= {"rows": ("a", "b"), "gamma": ("b",), "beta": ("b",)}
    inputs = {"x": data(*shape), "b": data(*shape)}
    return Problem("layernorm", {"a": 2, "b": 2, "c": 4}, weights, inputs, splits)


def halo(batch: int = 8) -> Problem:
    """A 3x3 convolution split by batch, height and width. Its input is trained too."""
    data = _Data()
    weights = {"x": data(batch, 64, 56, 56), "w": data(64, 64, 3, 3, terms=64 * 9)}
    return Problem("halo", dict.fromkeys("abc", 2), weights, {}, {"x": ("a", "", "b", "c")})


def resnet50(batch: int = 32) -> Problem:
    """Data-parallel ResNet-50.

    Even unsharded, its float32 gradients are a few percent off in the first step, and 30% in the
    second. So only the first can be compared with float64.
    """
    sp.set_seed(0)
    data, weights = _Data(), {p.name: p.asnumpy() for p in ResNet50().trainable_params()}
    inputs = {"x": data(batch, 3, 224, 224), "labels": data.labels(batch, 1001)}
    splits: dict[str, Splits] = dict.fromkeys(inputs, ("a",))
    return Problem("resnet50", {"a": 8}, weights, inputs, splits, allowed=0.1, steps=1)


def gpt(batch: int = 8) -> Problem:
    """A decoder split 2 ways by batch and 4 by heads, columns and vocabulary, as in Megatron-LM."""
    sp.set_seed(0)
    weights = {p.name: p.asnumpy() for p in GPT(*GPT_SIZES).trainable_params()}
    text = _Data().rng.integers(GPT_SIZES[0], size=(batch, GPT_SIZES[1] + 1), dtype=np.int32)
    inputs = {"tokens": text[:, :-1].copy(), "targets": text[:, 1:].copy()}
    splits: dict[str, Splits] = dict.fromkeys([*inputs, "stream"], ("a",))
    splits |= {"columns": ("a", "", "b"), "embedding.words": ("b",)}
    for name in weights:
        layer, part = name.split(".")[-2:]
        if layer in ("query", "key", "value", "up"):
            splits[name] = ("b",)
        elif layer in ("output", "down") and part == "weight":
            splits[name] = ("", "b")
    return Problem("gpt", {"a": 2, "b": 4}, weights, inputs, splits)


def perceptron(ranks: int, batch: int = 4096, layers: int = 2) -> Problem:
    """A data-parallel perceptron whose global size does not depend on the ranks."""
    data = _Data()
    weights = {f"w{layer}": data(256, 256, terms=256) for layer in range(layers)}
    return Problem("perceptron", {"a": ranks}, weights, {"x": data(batch, 256)}, {"x": ("a",)})


STEADY: dict[str, Callable[[], Problem]] = {
    "reshape": reshape,
    "layernorm": layernorm,
    "halo": halo,
    "resnet50": resnet50,
    "gpt": gpt,
    "ranks512": lambda: perceptron(512),
    "ranks4096": lambda: perceptron(4096),
}
