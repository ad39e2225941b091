"""Elements that are NaN or infinite, and of which rounding decides which of these they are.

A BatchNorm of equal values with an infinite gamma gives rounding noise times infinity. Masked
scores and infinite terms are no such case: they give one result however the rest is rounded.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simparallel import reference
from simparallel.graph import Node
from simparallel.host.types import Array
from simparallel.judging.compare import Difference

_NUDGES = 8
_NOT_FINITE = (np.nan, np.inf, -np.inf)


def undecided(
    node: Node, inputs: Sequence[Array], output: int, difference: Difference, relative: float
) -> Array | None:
    """The undecided elements of an output, if no other is wrong. A finite one is never undecided.

    They are those that the reference changes when its inputs move by the `relative` bound.
    """
    actual, expected, _, wrong = difference
    if (wrong & (np.isfinite(actual) | np.isfinite(expected))).any():
        return None
    rng, changed = np.random.default_rng(0), np.zeros(expected.shape, bool)
    for _ in range(_NUDGES):
        nudges = [rng.uniform(-1, 1, x.shape) * min(relative, 0.5) for x in inputs]
        for sign in (1, -1):
            pairs = zip(inputs, nudges)
            nudged = [
                np.asarray(x * (1 + sign * by)) if x.dtype.kind == "f" else x for x, by in pairs
            ]
            found = reference.evaluate(node, nudged)[output]
            changed |= (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    return None if (wrong & ~changed).any() else changed & ~np.isfinite(expected)


def redrawn(array: Array, elements: Array, rng: np.random.Generator) -> Array:
    """With NaN or either infinity, at random, in the undecided `elements` that are not finite."""
    return np.where(elements & ~np.isfinite(array), rng.choice(_NOT_FINITE, array.shape), array)
