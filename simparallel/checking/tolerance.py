"""How far a correct result may be from the reference, derived from its rounding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from simparallel.dtypes import DType, computable, is_float, limits
from simparallel.graph import Node
from simparallel.host.types import Array
from simparallel.judging.tolerance import EXACT, Tolerance


@lru_cache(maxsize=1024)
def tolerance(
    terms: int, roundings: int, dtype: DType, operands: tuple[DType, ...], workers: int
) -> Tolerance:
    """The worst case for an inexact output of `dtype`, whatever the order of summation.

    Both sides round each term once. Beyond that the result is rounded to its own dtype, as is
    each partial result of the `workers` ranks that share the terms, and each step of their sum.
    """
    if not is_float(dtype):
        return EXACT
    computed, (stored, smallest, _) = _coarsest(operands), limits(dtype)
    stores = roundings + 2 * min(workers, terms)
    relative = 2 * (terms + roundings) * computed + stores * stored
    return Tolerance(relative, (terms + stores) * smallest)


@lru_cache(maxsize=256)
def _coarsest(dtypes: tuple[DType, ...]) -> float:
    """The largest unit roundoff in which any of these is computed."""
    return max([limits(computable(x))[0] for x in dtypes if is_float(x)])


def reduction_tolerance(terms: int, dtype: DType) -> Tolerance:
    """How far two sums or products of the same terms, in any orders, may be apart."""
    stored, smallest, _ = limits(dtype)
    return Tolerance(2 * terms * stored, 2 * terms * smallest)


def magnitudes(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
    """For each output, the sum of the absolute terms of each element, up to its sign."""
    op = node.op
    if op.magnitude:
        found = op.magnitude(inputs, outputs)
    elif not op.linear:
        return outputs
    else:
        found = op.reference(*[abs(x) if x.dtype.kind == "f" else x for x in inputs])
    return found if isinstance(found, (tuple, list)) else (found,)


def could_hide_a_term(terms: int, allowed: Tolerance) -> bool:
    """Whether a result could lack a term of average size and still be within tolerance."""
    return allowed.relative * terms >= 1
