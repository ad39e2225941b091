"""Seeded instances of every operator, and their unsharded outputs and gradients."""

import random
import zlib

import numpy as np
import pytest

from simparallel import Unsupported, autodiff, reference
from simparallel.dtypes import FLOAT64, is_float
from simparallel.graph import Graph, Spec
from simparallel.operators import REGISTRY


class Draw:
    def __init__(self, name, seed):
        self.random = random.Random(zlib.crc32(name.encode()) + seed)
        self.integer, self.choice = self.random.randint, self.random.choice

    def size(self):
        return self.random.choice(
            [2, 4, 6]
        )  # so that a whole tensor's sum is conclusive in float32


def sample(name, seed):
    """An operator and arrays for it; None if it is tested as a part of another."""
    kind, draw = REGISTRY[name], Draw(name, seed)
    found = kind.sample(draw, tuple(draw.size() for _ in range(draw.choice(kind.ndims))))
    if found is None:
        return None
    op, inputs = found
    specs = [x if isinstance(x, Spec) else Spec(tuple(x), FLOAT64) for x in inputs]
    domains = [*op.domains(*specs), *[None] * len(specs)]
    rng = np.random.default_rng(seed)
    return op, [_array(rng, spec, domain) for spec, domain in zip(specs, domains)]


def _array(rng, spec, domain):
    if spec.dtype.kind == "b":
        return np.asarray(rng.random(spec.shape) < 0.5)
    if not is_float(spec.dtype):
        low, high = np.ceil(domain or (1, 9)).astype(int)
        return np.asarray(rng.integers(low, high, spec.shape), spec.dtype)
    return np.asarray(rng.uniform(*domain, spec.shape) if domain else rng.normal(size=spec.shape))


SAMPLED = sorted(
    name
    for name, kind in REGISTRY.items()
    if kind.__module__.startswith("simparallel.") and sample(name, 0)
)
every_operator = pytest.mark.parametrize("name", SAMPLED)


class Unsharded:
    """One operator and its backward graph, run by the reference.

    `weights` holds a random upstream gradient for each output that can be differentiated.
    """

    def __init__(self, op, arrays):
        self.op, self.arrays = op, arrays
        for count in (op.visible, 1, 0):
            try:
                self._trace(count)
                break
            except Unsupported:
                assert count != 0

    def _trace(self, count):
        rng = np.random.default_rng(1)
        with Graph() as self.graph:
            self.inputs = [self._leaf(x) for x in self.arrays]
            found = self.op(*self.inputs)
            self.results = found if isinstance(found, tuple) else (found,)
            self.forward = list(self.graph.nodes)
            self.weights = {
                index: np.asarray(rng.normal(size=out.shape))
                for index, out in enumerate(self.results[:count])
                if is_float(out.dtype)
            }
            seeds = [
                (self.results[i], self._leaf(w, self.results[i].dtype))
                for i, w in self.weights.items()
            ]
            sources = [[x] for x in self.inputs]
            self.slopes = autodiff.gradients(self.graph, self.forward, seeds, sources)

    def _leaf(self, array, dtype=None):
        return self.graph.leaf("input", "", Spec(array.shape, dtype or array.dtype), lambda: array)

    def outputs(self, arrays=None):
        leaves = self._leaves() | dict(zip(self.inputs, arrays or self.arrays))
        return reference.run(self.forward, leaves, self.results)[: self.op.visible]

    def gradients(self):
        return reference.run(self.graph.nodes, self._leaves(), self.slopes)

    def loss(self, arrays):
        outputs = self.outputs(arrays)
        return sum((outputs[index] * weight).sum() for index, weight in self.weights.items())

    def _leaves(self):
        return {leaf.value: leaf.load() for leaf in self.graph.leaves}
