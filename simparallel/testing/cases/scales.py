"""How large a case's tensors are. Most are small, and some cross every size threshold."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from simparallel.graph import Node
from simparallel.host.types import Shape
from simparallel.planner.strategy import divisors
from simparallel.testing.cases.draws import Source

# The most elements in a drawn shape: under Hypothesis, which has a deadline, and in a campaign.
USUAL, LARGEST = 20_000, 400_000
# So many times its scale an operator may have in one tensor, in terms, and in multiply-adds.
_GROWTH, _TERMS, _MULTIPLY_ADDS = 5, 8, 200
_OUTPUTS = 70


class Scale(NamedTuple):
    """A shape has about `least` to `most` elements, and a network so many `operators` at most."""

    name: str
    least: int
    most: int
    operators: float


SMALL = Scale("small", 1, 1200, math.inf)
MEDIUM = Scale("medium", 1200, USUAL, 5)
LONG = Scale("long", 200, LARGEST // 2, 3)
LARGE = Scale("large", 2 * USUAL, LARGEST, 2)
_SCALES = (SMALL,) * 30 + (MEDIUM,) * 4 + (LONG,) * 4 + (LARGE,) * 2


def scale(draw: Source, max_elements: int) -> Scale:
    found = draw.choice(_SCALES)
    if found.least >= max_elements:
        found = SMALL
    return found._replace(most=min(found.most, max_elements))


@lru_cache(maxsize=256)
def sizes(devices: int, scale: Scale, *, even: bool) -> tuple[int, ...]:
    """Sizes worth splitting. Uneven shards, empty ones too, come from any small size."""
    wider = () if scale.name == "small" else (17, 32, 40, 48, 67, 144)
    if not even:
        return (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 1, *wider)
    parts = [d for d in divisors(devices) if 1 < d <= 16]
    found = {d * m for d in parts for m in (1, 2, 3) if d * m <= 24}
    return (*sorted(found | {2, 4, 6}), *sorted({3, 5} - found), 1, *wider)


def small_shape(draw: Source, ndim: int, elements: int = SMALL.most) -> Shape:
    """Distinct sizes if there is room, so that no two dimensions can be confused unnoticed."""
    found: list[int] = []
    for left in reversed(range(ndim)):
        room = elements // math.prod(found) // math.factorial(min(left, 3) + 1)
        fitting = [size for size in draw.sizes if size <= room] or [1]
        found.append(draw.choice([size for size in fitting if size not in found] or fitting))
    turn = draw.integer(0, max(ndim - 1, 0))  # the last sizes had the least room
    return tuple(found[turn:] + found[:turn])


def shape(draw: Source, ndim: int, scale: Scale, unit: int) -> Shape:
    """A shape at this scale. Its long dimensions are mostly multiples of `unit`."""
    if scale.name == "small" or not ndim:
        return small_shape(draw, ndim, scale.most)
    elements = between(draw, scale.least, scale.most)
    if scale.name == "long":
        found = [draw.integer(1, 4) for _ in range(ndim - 1)]
        length = _rounded(draw, elements / math.prod(found), unit)
        found.insert(ndim - 1 - draw.integer(0, ndim - 1), length)
        return tuple(found)
    shares = [draw.integer(1, 4) for _ in range(ndim)]
    return tuple([_rounded(draw, elements ** (share / sum(shares)), unit) for share in shares])


def between(draw: Source, low: int, high: int) -> int:
    """Each order of magnitude is as likely as any other."""
    return round(low * (high / low) ** (draw.integer(0, 255) / 255))


def _rounded(draw: Source, size: float, unit: int) -> int:
    """Some sizes are powers of 2, which fill their last block exactly."""
    if draw.one_in(6):
        return 1 << int(math.log2(max(size, 1)))
    step = max([d for d in divisors(unit) if d <= max(size, 1)])
    return max(int(size) // step * step, 1)


def affords(scale: Scale, node: Node) -> bool:
    """Whether a node is cheap enough. One that relates all pairs of a long dimension is not."""
    if scale.name == "small":
        return True
    if len(node.outputs) > _OUTPUTS:
        return False
    largest = max([math.prod(x.shape) for x in (*node.inputs, *node.outputs)])
    terms = math.prod(node.outputs[0].shape) * node.rule.terms if node.rule.reduced else 0
    multiplies = node.op.linear and len(node.inputs) == 2
    most = scale.most * (_MULTIPLY_ADDS if multiplies else _TERMS)
    return largest <= min(_GROWTH * scale.most, LARGEST) and terms <= most
