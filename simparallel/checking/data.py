"""Data that reveals faults. On constant data a misplaced shard changes nothing."""

from __future__ import annotations

import math

import numpy as np

from simparallel.dtypes import is_float
from simparallel.graph import Graph, Leaf, Node, Value
from simparallel.host.types import Array
from simparallel.operators.base import Domain

# Values that are uniform here have a variance near 1.
SIGNED = Domain(-1.75, 1.75)
# Beyond this many elements a shuffle costs too much, and keeps neighbours too little apart.
_SPACED = 1 << 14
# Users draw inputs from default_rng(0) too, and an upstream gradient must not equal its input.
_STREAM = 1


def generator(seed: int) -> np.random.Generator:
    """The source of a check's random numbers."""
    return np.random.default_rng([seed, _STREAM])


def spaced(rng: np.random.Generator, shape: tuple[int, ...], low: float, high: float) -> Array:
    """Values from low to high, each well inside a cell of its own, in random order.

    The middle of the range lies between two cells, so ReLU and max meet no near-tie.
    """
    size = math.prod(shape)
    array, cells = rng.random(size), 1
    if size <= _SPACED:
        cells = size + size % 2
        array = array * 0.5 + 0.25 + rng.permutation(cells)[:size]
    array *= (high - low) / cells
    array += low
    return array.reshape(shape)


def is_constant(array: Array) -> bool:
    """Whether several elements, or a lone zero, all have one finite value."""
    first = array.item(0)
    if array.size == 1:
        return bool(first == 0)
    return bool(array.item(-1) == first and math.isfinite(first) and (array == first).all())


def replaceable(leaf: Leaf) -> bool:
    """Constants, hyperparameters and optimizer state mean what they say, and are kept."""
    if leaf.variable is None:
        return leaf.kind == "input"
    if leaf.variable.follows is not None:
        return False
    return leaf.variable.requires_grad or math.prod(leaf.value.shape) > 1


def is_filler(leaf: Leaf) -> bool:
    """A constant tensor with one value everywhere, such as indices that all name the same row."""
    return leaf.kind == "constant" and math.prod(leaf.value.shape) > 1 and is_constant(leaf.load())


class Revealer:
    """Draws leaves within the domains of the operators that take them."""

    def __init__(self, graph: Graph, rng: np.random.Generator, *, positive: bool = False) -> None:
        self.rng, self.positive = rng, positive
        self.domains: dict[Value, Domain] = {}
        self.fan_in: dict[Value, int] = {}
        for node in reversed(graph.nodes):
            if node.phase != "forward":
                continue
            found = list(zip(node.inputs, node.op.domains(*node.inputs)))
            if node.inputs and (node.op.exact or node.kind == "Cast") and not found:
                found = self._passed_on(node)
            for value, domain in found:
                if domain:
                    self.domains[value] = _narrowed(domain, self.domains.get(value, domain))
            if node.op.linear and len(node.inputs) == 2:
                self.fan_in[node.inputs[1]] = node.rule.terms

    def _passed_on(self, node: Node) -> list[tuple[Value, Domain | None]]:
        """A node that only moves values needs of its inputs what is needed of its output."""
        output = node.outputs[0]
        if output in self.fan_in:
            self.fan_in[node.inputs[0]] = self.fan_in[output]
        wanted = self.domains.get(output)
        if wanted is None:
            return []
        moved = node.inputs if node.kind in ("Concat", "Stack") else node.inputs[:1]
        # Bounds that differ by column do not survive a change of shape.
        return [(x, wanted) for x in moved if np.ndim(wanted.low) == 0 or x.shape == output.shape]

    def draw(self, leaf: Leaf) -> Array | None:
        """Random values; None for integers whose valid range is unknown."""
        value = leaf.value
        domain = self.domains.get(value)
        if value.dtype.kind == "b":
            return np.asarray(self.rng.random(value.shape) < 0.5)
        if not is_float(value.dtype):
            if domain is None:
                return None
            low, high = np.ceil(domain).astype(np.int64)
            return np.asarray(self.rng.integers(low, high, value.shape), value.dtype)
        if domain:
            return spaced(self.rng, value.shape, *domain)
        # A factor of a long sum is scaled down, so that values stay near 1 at any depth.
        terms = self.fan_in.get(value, 1)
        if self.positive:
            return spaced(self.rng, value.shape, 0.25 / terms, 0.75 / terms)
        bound = SIGNED.high / math.sqrt(terms)
        return spaced(self.rng, value.shape, -bound, bound)


def _narrowed(first: Domain, second: Domain) -> Domain:
    both = Domain(np.maximum(first.low, second.low), np.minimum(first.high, second.high))
    return both if np.all(both.low < both.high) else first
