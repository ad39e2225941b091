"""How far a correct result may be from the reference, derived from its rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.graph import Node
from simparallel.graph.dtypes import DType, computable, is_float, limits
from simparallel.host.buffers import Array


class Tolerance(NamedTuple):
    """An element may be off by `relative * magnitude + floor`. The floor covers underflow."""

    relative: float
    floor: float

    def of(self, magnitude: Any) -> Any:
        return self.relative * magnitude + self.floor


EXACT = Tolerance(0.0, 0.0)


def tolerance(node: Node, dtype: DType, operands: Sequence[DType], workers: int) -> Tolerance:
    """The worst case for an output of `dtype`, whatever the order of summation.

    Both sides round each term once. Beyond that the result is rounded to its own dtype, as is
    each partial result of the `workers` ranks and each step of their reduction.
    """
    op = node.op
    if op.exact or not is_float(dtype):
        return EXACT
    terms = node.rule.terms
    computed = max([limits(computable(x))[0] for x in operands if is_float(x)])
    stored, smallest, _ = limits(dtype)
    stores = op.roundings + 2 * min(workers, terms)
    relative = 2 * (terms + op.roundings) * computed + stores * stored
    return Tolerance(relative, (terms + stores) * smallest)


def magnitudes(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
    """For each output, the sum of the absolute terms of each element."""
    found = node.op.magnitude(inputs, outputs)
    return found if isinstance(found, tuple | list) else (found,)


def could_hide_a_term(node: Node, dtype: DType, allowed: Tolerance) -> bool:
    """Whether a 16-bit result could lack a term of average size and still be within tolerance."""
    return dtype.itemsize == 2 and allowed.relative * node.rule.terms >= 1


def largest_finite(array: Any) -> float:
    """The largest finite element of an array that has no negative ones."""
    peak = float(np.max(array))
    return peak if peak < np.inf else float(np.max(array, where=np.isfinite(array), initial=0))
