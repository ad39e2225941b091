"""Judges a large result some rows at a time, since large temporaries cost fresh pages."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from simparallel import reference
from simparallel.checking.tolerance import magnitudes
from simparallel.dtypes import widened
from simparallel.graph import Node
from simparallel.host.types import Array
from simparallel.judging.compare import identical, within
from simparallel.judging.tolerance import EXACT, Tolerance

# A band has about this many elements, so that its temporaries stay in cache. A result is large
# from this many bands on.
BAND, LARGE = 1 << 14, 8

# For each output, the largest error and the largest sum of terms.
Errors = list[tuple[float, float]]


def rows_per_band(node: Node) -> int:
    """0 unless each row depends on its own alone, by the rule, and there are several bands."""
    shape, rule = node.outputs[0].shape, node.rule
    lead = rule.outputs[0][:1]
    # Only a kernel that is told no offset is sure to treat all rows alike. A scatter does not.
    if not node.op.kernel or node.op.positional or rule.tied or lead in "1" + rule.reduced:
        return 0
    if lead in rule.coupled + rule.whole or any(dims[:1] != lead for dims in rule.outputs):
        return 0
    if any(lead in dims[1:] for dims in rule.inputs) or lead not in "".join(rule.inputs):
        return 0
    # Every band reads the other inputs anew, such as the weights of a product.
    shared = [x.shape for x, dims in zip(node.inputs, rule.inputs) if lead not in dims]
    rows = max(1, max(BAND, 2 * sum(map(math.prod, shared))) // math.prod(shape[1:]))
    return rows if 2 * rows <= shape[0] else 0


def errors(
    node: Node, inputs: list[Array], actuals: Sequence[Array], allowed: list[Tolerance], rows: int
) -> Errors | None:
    """None if anything is amiss, which is left to a comparison of the whole to confirm."""
    lead, worst = node.rule.outputs[0][0], [(0.0, 0.0)] * len(actuals)
    for start in range(0, len(actuals[0]), rows):
        band = slice(start, start + rows)
        given = [x[band] if lead in dims else x for x, dims in zip(inputs, node.rule.inputs)]
        try:
            found = node.op.reference(*given)
        except ValueError:  # an attribute holds the whole shape
            return None
        found = found if isinstance(found, (tuple, list)) else [found]
        outputs = [np.asarray(x, widened(actual.dtype)) for x, actual in zip(found, actuals)]
        if [x.shape for x in outputs] != [x[band].shape for x in actuals]:
            return None
        sizes: Sequence[Array] = ()
        for index, (stored, expected, bound) in enumerate(zip(actuals, outputs, allowed)):
            actual = reference.wide(stored[band])
            if bound is EXACT:
                if not identical(actual, expected):
                    return None
                continue
            sizes = sizes or magnitudes(node, given, outputs)
            error, scale, wrong = within(actual, expected, sizes[index], bound, stored.dtype)
            if wrong:
                return None
            worst[index] = max(worst[index][0], error), max(worst[index][1], scale)
    return worst
