"""Recognises the shapes that sharding faults leave in a result. It needs only arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.host.types import Array
from simparallel.judging.compare import compare
from simparallel.layout import Layout, part, ways

# Fewer elements than this cannot tell a pattern from chance.
_STATISTICS = 64
# The shards that are searched for a misplaced one.
_SEARCHED = 256
# Values further apart than this have nothing to do with each other.
_LARGEST_FACTOR = 2.0**64


class _Evidence(NamedTuple):
    actual: Array
    expected: Array
    allowed: Array
    wrong: Array
    layout: Layout | None


def cause(actual: Array, expected: Array, allowed: Any, layout: Layout | None = None) -> str:
    """The likely cause of a difference between two global arrays, or "" if there is no pattern.

    `allowed` is the error allowed in each element, and `layout` is how `actual` was held.
    """
    with np.errstate(all="ignore"):
        actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        _, difference = compare(actual, expected, allowed)
        if difference is None:
            return ""
        bounds = np.broadcast_to(np.asarray(allowed, float), expected.shape)
        boxed = layout if layout and not layout.parts else None
        evidence = _Evidence(actual, expected, bounds, difference.wrong, boxed)
        for pattern in _PATTERNS:
            if found := pattern(evidence):
                return found
        return ""


@np.errstate(all="ignore")
def cause_among_replicas(copies: Sequence[Array], expected: Array, allowed: Any) -> str:
    """Why ranks that should each hold `expected` hold `copies` instead, or ""."""
    distinct = list({np.asarray(x, float).tobytes(): np.asarray(x, float) for x in copies}.values())
    if len(distinct) < 2 or any(_close(x, expected, allowed) for x in distinct):
        return ""
    for name, combine in (("sum", np.sum), ("maximum", np.max), ("minimum", np.min)):
        if any(
            _close(combine(x, 0), expected, allowed) for x in (distinct, np.array(copies, float))
        ):
            return f"each holds a partial {name} that was never reduced"
    if _close(np.mean(distinct, 0), expected, allowed):
        return "each holds its own part of a mean that was never taken"
    return ""


@np.errstate(all="ignore")
def cause_among_terms(actual: Array, terms: Mapping[int, Array], allowed: Any) -> str:
    """How `actual` came from the `terms` of ranks that should have been summed, or ""."""
    wide = {rank: np.asarray(term, float) for rank, term in terms.items()}
    total, slack = sum(wide.values()), 2 * allowed
    for rank, term in wide.items():
        if _close(actual, total - term, slack):
            return f"it is a partial sum, which lacks the term of rank {rank}"
        if _close(actual, total + term, slack):
            return f"the term of rank {rank} is counted twice"
    for rank, term in wide.items():
        if _close(actual, term, slack):
            return f"it is a partial sum, of the term of rank {rank} alone"
    for count, start in enumerate(itertools.accumulate(wide.values()), 1):
        if _close(actual, start, slack) or _close(actual, total - start, slack):
            return f"it is a partial sum, over a group that is cut after {count} of its ranks"
    for name, combine in (("mean", np.mean), ("maximum", np.max), ("minimum", np.min)):
        if _close(actual, combine(list(wide.values()), 0), slack):
            return f"it is the {name} of the {len(wide)} ranks' terms, and not their sum"
    return ""


def _close(actual: Any, expected: Any, allowed: Any) -> bool:
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return actual.shape == expected.shape and compare(actual, expected, allowed)[1] is None


def _not_finite(seen: _Evidence) -> str:
    actual, expected = seen.actual[seen.wrong], seen.expected[seen.wrong]
    if not np.isfinite(actual).any():
        what = "infinite" if np.isinf(actual).all() else "NaN"
        return f"it is {what} where the unsharded value is not"
    if not np.isfinite(expected).any():
        return "it is finite where the unsharded value is not"
    return ""


def _scaled(seen: _Evidence) -> str:
    actual, expected = seen.actual[seen.wrong], seen.expected[seen.wrong]
    best = np.argmax(np.abs(expected))
    ratio = actual[best] / expected[best]
    if not 1 / _LARGEST_FACTOR <= abs(ratio) <= _LARGEST_FACTOR:
        return ""
    count = round(max(abs(ratio), 1 / abs(ratio)))
    exact = math.copysign(count if abs(ratio) >= 1 else 1 / count, ratio)
    slack = seen.allowed[seen.wrong] * 2 * max(abs(ratio), 1)
    if exact != 1 and _close(actual, expected * exact, slack):
        if count == 1:
            return "it has the wrong sign"
        factor = f"{'-' if exact < 0 else ''}{'' if abs(ratio) > 1 else '1/'}{count}"
        return f"it is {factor} times the unsharded value{_meaning(count, seen.layout)}"
    slack = slack + np.abs(expected) * slack[best] / abs(expected[best])
    telling = len(np.unique(expected)) > 2 and abs(ratio - 1) > 1e-6
    if telling and _close(actual, expected * ratio, slack):
        return f"it is {ratio:.6g} times the unsharded value"
    return ""


def _meaning(count: int, layout: Layout | None) -> str:
    """What else in a layout has this size."""
    if layout is None:
        return ""
    named = layout.mesh.shape.items() if layout.mesh else ()
    if axes := [f'"{name}"' for name, size in named if size == count]:
        return f", and {count} is the size of axis {' and of axis '.join(axes)}"
    facts = {ways(axes): f"ways that dimension {d} is split" for d, axes in enumerate(layout.dims)}
    facts |= {layout.copies: "ranks that hold each shard", len(layout.ranks): "ranks"}
    return f", and {count} is the number of {facts[count]}" if count in facts else ""


def _misplaced_shards(seen: _Evidence) -> str:
    layout = seen.layout
    if layout is None or len(boxes := layout.boxes(seen.wrong.shape)) > _SEARCHED:
        return ""
    holders: dict[int, int] = {}
    for rank, block in zip(layout.ranks, layout.blocks):
        holders.setdefault(block, rank)
    pairs = []
    for block, box in enumerate(boxes):
        if part(seen.wrong, box).any():
            held = part(seen.actual, box)
            owners = (
                holders[other]
                for other, at in enumerate(boxes)
                if held.any() and _close(held, part(seen.expected, at), part(seen.allowed, at))
            )
            if (owner := next(owners, None)) is None:
                return ""
            pairs.append((holders[block], owner))
    held_by = sorted(holder for holder, _ in pairs)
    owned_by = sorted(owner for _, owner in pairs)
    kind = "permuted" if held_by == owned_by else "misplaced"
    moves = [f"rank {holder} holds the shard of rank {owner}" for holder, owner in pairs]
    return f"its shards are {kind}: {_listed(moves)}"


def _reordered(seen: _Evidence) -> str:
    actual, expected, allowed, wrong, _ = seen
    if actual.ndim > 1 and _close(actual, expected.swapaxes(-1, -2), allowed.swapaxes(-1, -2)):
        return "its last two dimensions are transposed"
    order = np.argsort(expected[wrong])
    if _close(np.sort(actual[wrong]), expected[wrong][order], allowed[wrong][order]):
        return "it has the right elements in permuted order"
    return ""


def _one_element(seen: _Evidence) -> str:
    return "only one element is wrong" if seen.wrong.size > 2 and seen.wrong.sum() == 1 else ""


def _at_borders(seen: _Evidence) -> str:
    """Every wrong element is near a cut, some are on one, and those furthest from any are right."""
    layout, shape = seen.layout, seen.wrong.shape
    if layout is None:
        return ""
    distances = {}
    for dim, size in enumerate(shape):
        cuts = {span.start for span in layout.spans(dim, size)} - {0, size}
        if cuts and not layout.ranges:
            near = np.abs(np.arange(size)[:, None] + 0.5 - np.array([*cuts])).min(1) + 0.5
            distances[dim] = near.reshape(-1, *[1] * (len(shape) - dim - 1))
    for count in (1, 2):
        for dims in itertools.combinations(distances, count):
            near = np.minimum(distances[dims[0]], distances[dims[-1]]) + np.zeros(shape)
            reach = near[seen.wrong].max()
            # A wrong shard in the middle is near cuts too, but leaves its neighbours right.
            on_cuts = seen.wrong[near == 1]
            dense = 2 * on_cuts.sum() > on_cuts.size or not _whole_shards(seen, layout)
            if near[seen.wrong].min() == 1 and reach < near.max() and dense:
                noun = "dimension" if count == 1 else "dimensions"
                along = " and ".join(map(str, dims))
                return (
                    f"it is wrong only at shard borders, within {reach:.0f} of them along "
                    f"{noun} {along}, as when a halo is missing"
                )
    return ""


def _whole_shards(seen: _Evidence, layout: Layout) -> bool:
    masks = [part(seen.wrong, box) for box in layout.boxes(seen.wrong.shape)]
    return all(mask.all() or not mask.any() for mask in masks)


def _lost(seen: _Evidence) -> str:
    return "" if seen.actual[seen.wrong].any() else "it is zero wherever it is wrong"


def _offset(seen: _Evidence) -> str:
    error = seen.actual - seen.expected
    dims = [
        dim
        for dim, size in enumerate(error.shape)
        if size > 1
        and np.ptp(seen.expected, dim).max() > 0
        and (np.ptp(error, dim) <= 2 * seen.allowed.max(dim)).all()
    ]
    if not dims:
        return ""
    return (
        f"its error repeats along dimension {_listed(map(str, dims))}, as when a bias is added on "
        "every rank or on none"
    )


def _partial(seen: _Evidence) -> str:
    """Some of a sum's independent terms are correlated with it, and not with the other terms."""
    have, whole = seen.actual[seen.wrong], seen.expected[seen.wrong]
    if have.size < _STATISTICS:
        return ""

    def score(a: Array, b: Array) -> float:
        return float((a @ b) / np.sqrt((a * a) @ (b * b)))

    share = (have @ whole) / (whole @ whole)
    if score(have, whole) > 3 and abs(score(have, whole - have)) < 3 and share < 0.9:
        return f"it looks like a partial sum, with about {share:.0%} of its terms"
    return ""


def _listed(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed if len(listed) <= 4 else [*listed[:4], "..."])


_PATTERNS: tuple[Callable[[_Evidence], str], ...] = (
    _not_finite,
    _one_element,
    _scaled,
    _misplaced_shards,
    _reordered,
    _at_borders,
    _lost,
    _offset,
    _partial,
)
