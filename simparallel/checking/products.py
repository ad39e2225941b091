"""Judges a large product against a part of its allowance, which can only be stricter.

The allowance grows with the sum of each element's absolute terms, which is a product of its own. A
right result errs by far less, so the first few terms nearly always allow enough. That saves a
tenth of the check of a ResNet.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from simparallel.graph import Node
from simparallel.host.types import Array
from simparallel.operators.conv import Conv2D, Conv2DBackpropFilter, Conv2DBackpropInput
from simparallel.operators.matmul import MatMul

# The references of these take any length of their first summed factor.
_PRODUCTS = (Conv2D, Conv2DBackpropInput, Conv2DBackpropFilter, MatMul)
# A product is large from this many multiply-adds on.
LARGE = 1 << 24
# One index of that factor in _SHARE is taken. A ReLU could leave so few all zero, so they are at
# least _INDICES, or as many as have _TERMS terms.
_SHARE, _INDICES, _TERMS = 8, 32, 512


def least_magnitudes(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array | None:
    """A lower bound on each element's sum of absolute terms, if that is much cheaper."""
    rule = node.rule
    if type(node.op) not in _PRODUCTS or math.prod(node.outputs[0].shape) * rule.terms < LARGE:
        return None
    factor = rule.reduced[0]
    if not all(factor in dims for dims in rule.inputs):  # a convolution in groups
        return None
    length = rule.sizes[factor]
    taken = max(length // _SHARE, min(_INDICES, math.ceil(_TERMS * length / rule.terms)))
    if 2 * taken > length:
        return None
    parts = [x.take(range(taken), dims.index(factor)) for x, dims in zip(inputs, rule.inputs)]
    found: Array = node.op.reference(*map(np.abs, parts))
    if type(node.op) is Conv2DBackpropFilter:  # a channel is often zero in a few whole images
        np.maximum(found, np.abs(outputs[0]), out=found)
    return found
