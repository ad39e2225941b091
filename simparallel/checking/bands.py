"""Judges a large result in bands, on all threads, so that its temporaries stay in cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simparallel import reference
from simparallel.checking.tolerance import magnitudes
from simparallel.dtypes import widened
from simparallel.graph import Node
from simparallel.host import threads
from simparallel.host.types import Array
from simparallel.judging.compare import identical, within
from simparallel.judging.tolerance import EXACT, Tolerance
from simparallel.operators.batch_norm import BatchNorm, BatchNormGrad
from simparallel.operators.pool import MaxPool

# A band has about this many elements. A result is large from this many bands on.
BAND, LARGE = 1 << 16, 2
# For operators that expand or are told their offsets, a factor whose indices they treat alike.
_ALIKE: dict[type, str] = {BatchNorm: "b", BatchNormGrad: "b", MaxPool: "n"}

# For each output, the largest error and the largest sum of terms.
Errors = list[tuple[float, float]]


class Banding(NamedTuple):
    """Bands take `width` indices of a `factor` each."""

    factor: str
    width: int


def banding(node: Node) -> Banding | None:
    """None unless there are several bands, each of which depends on its own inputs alone."""
    factor, rule = _ALIKE.get(type(node.op)) or _free_rows(node), node.rule
    if not factor:
        return None
    length = rule.sizes[factor]
    # Every band reads the other inputs anew, such as the weights of a product.
    shared = [x.shape for x, dims in zip(node.inputs, rule.inputs) if factor not in dims]
    elements = max(BAND, 2 * sum(map(math.prod, shared)))
    width = max(1, elements * length // math.prod(node.outputs[0].shape))
    return Banding(factor, width) if 2 * width <= length else None


def _free_rows(node: Node) -> str:
    """The factor of dimension 0, if by the rule each row depends on its own alone."""
    rule = node.rule
    lead = rule.outputs[0][:1]
    # Only a kernel that is told no offset is sure to treat all rows alike. A scatter does not.
    if not node.op.kernel or node.op.positional or rule.tied or lead in "1" + rule.reduced:
        return ""
    if lead in rule.coupled + rule.whole or any(dims[:1] != lead for dims in rule.outputs):
        return ""
    if any(lead in dims[1:] for dims in rule.inputs) or lead not in "".join(rule.inputs):
        return ""
    return lead


def errors(
    node: Node,
    inputs: list[Array],
    actuals: Sequence[Array],
    allowed: list[Tolerance],
    bands: Banding,
) -> Errors | None:
    """None if anything is amiss, which is left to a comparison of the whole to confirm."""
    starts = range(0, node.rule.sizes[bands.factor], bands.width)
    found: list[Errors | None] = []

    def judge(start: int) -> None:
        band = slice(start, start + bands.width)
        given = _cut(inputs, node.rule.inputs, bands.factor, band)
        results = _cut(actuals, node.rule.outputs, bands.factor, band)
        found.append(_errors_of_band(node, given, results, allowed))

    threads.for_each(judge, starts, sum([x.size for x in actuals]))
    passed = [errors for errors in found if errors is not None]
    if len(passed) < len(starts):
        return None
    return [(max(x[0] for x in each), max(x[1] for x in each)) for each in zip(*passed)]


def _errors_of_band(
    node: Node, given: list[Array], results: list[Array], allowed: list[Tolerance]
) -> Errors | None:
    try:
        found = node.op.reference(*given)
    except ValueError:  # an attribute holds the whole shape
        return None
    found = found if isinstance(found, (tuple, list)) else [found]
    outputs = [np.asarray(x, widened(stored.dtype)) for x, stored in zip(found, results)]
    if [x.shape for x in outputs] != [x.shape for x in results]:
        return None
    sizes: Sequence[Array] = ()
    errors: Errors = []
    for index, (stored, expected, bound) in enumerate(zip(results, outputs, allowed)):
        actual = reference.wide(stored)
        if bound is EXACT:
            error, scale, wrong = 0.0, 0.0, not identical(actual, expected)
        else:
            sizes = sizes or magnitudes(node, given, outputs)
            error, scale, difference = within(actual, expected, sizes[index], bound, stored.dtype)
            wrong = difference is not None
        if wrong:
            return None
        errors.append((error, scale))
    return errors


def _cut(arrays: Sequence[Array], letters: Sequence[str], factor: str, band: slice) -> list[Array]:
    """Each array's part of a band, in one piece of memory. One without the factor stays whole."""
    parts = []
    for array, dims in zip(arrays, letters):
        if factor in dims:
            array = np.ascontiguousarray(array[(slice(None),) * dims.index(factor) + (band,)])
        parts.append(array)
    return parts
