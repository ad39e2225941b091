"""Explains shards that a Judge rejects, above all by a layout in which they would be right."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT32, FLOAT64, wide
from simparallel.errors import Mismatch
from simparallel.host.types import Shape
from simparallel.judging import diagnosis, patterns
from simparallel.judging.compare import Difference, compare
from simparallel.judging.copies import Copy, Held, misshapen
from simparallel.judging.diagnosis import Subject
from simparallel.judging.judge import Judge
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks

_MOST_PARTS, _MOST_AXES = 16, 4
# An error beyond this is not put down to float32.
_SINGLE = 1e-3


def of_shapes(judge: Judge, held: Held, layout: Layout, subject: Subject) -> Mismatch:
    shape = judge.expected.shape
    wrong = misshapen(held, layout, shape)
    rank, right = next(iter(wrong.items()))
    return Mismatch(
        f"{subject.what} has the wrong shape on {show_ranks(wrong)}: rank {rank} holds "
        f"{held[rank].shape}, but its shard of {shape} in layout {layout} is {right}."
        + _other_split(judge, held, layout),
        ranks=tuple(wrong),
        cause="shape",
        phase=subject.phase,
        step=subject.step,
    )


@np.errstate(all="ignore")
def of_values(judge: Judge, held: Held, layout: Layout, subject: Subject) -> Mismatch:
    """It names every rank that is wrong, and shows the first wrong copy."""
    dtype, copies = judge.rounding(held), judge.copies(held, layout)
    ranks, faulty = set[int](), []
    for copy in copies:
        _, allowed, difference = judge.measure(copy, dtype, len(held))
        if difference:
            ranks.update(copy.holders_of(difference.wrong, layout))
            faulty.append((copy, allowed, difference.wrong))
    first, allowed, wrong = faulty[0]

    def holder(index: tuple[int, ...]) -> str:
        marked = np.zeros(wrong.shape, bool)
        marked[index] = True
        where = f"as the {layout.reduction} of" if layout.partial else "on"
        return f"{where} {show_ranks(first.holders_of(marked, layout))}"

    shown = Difference(first.whole, wide(judge.expected), allowed, wrong)
    cause = _cause(judge, held, layout, shown, _dissent(copies, first, layout, allowed))
    return diagnosis.of_held(subject, shown, ranks, cause, holder)


def relabelled(judge: Judge, held: Held, layout: Layout) -> tuple[str, Layout] | None:
    """What it says of the shards that they would be right in another layout, and that layout."""
    given = judge.copies(held, layout)
    for label, candidate in _relabellings(layout, judge.expected.shape):
        with contextlib.suppress(ValueError):  # it does not fit the shape
            if not ((finding := judge.agrees(held, candidate)) and finding.shown):
                continue
            # The mean of equal replicas is no other value, and only has more tolerance.
            whole = judge.copies(held, candidate)[0].whole
            if not all(np.array_equal(whole, copy.whole) for copy in given):
                return label, candidate
    return None


def _cause(judge: Judge, held: Held, layout: Layout, shown: Difference, dissent: str) -> str:
    pattern = patterns.cause(shown.actual, judge.expected, shown.allowed, layout)
    if found := relabelled(judge, held, layout):
        label, candidate = found
        label += f", so it is right in layout {candidate}"
        # Equal replicas that add up to the value may just as well be scaled wrongly.
        if pattern and not dissent and set(candidate.partial) > set(layout.partial):
            return f"{pattern}; or else {label}"
        return _joined(dissent, label)
    if judge.rounding(held) == FLOAT64:
        single = dataclasses.replace(judge, dtypes=[FLOAT32]).agrees(held, layout)
        if single and single.error < _SINGLE:
            return "it is as close as float32 allows, so some work may be done in float32"
    return _joined(dissent, pattern)


def _joined(*causes: str) -> str:
    return "; ".join(cause for cause in causes if cause)


def _dissent(copies: list[Copy], first: Copy, layout: Layout, allowed: Any) -> str:
    """Two replicas that are further apart than rounding explains, or ""."""
    selectors = layout.selectors(first.whole.shape)
    for other in copies:
        if apart := compare(other.whole, first.whole, 2 * allowed)[1]:
            block = next(i for i, at in enumerate(selectors) if apart.wrong[at].any())
            low, high = sorted([first.holders[block][0], other.holders[block][0]])
            return f"replicas differ, as on ranks {low} and {high}"
    return ""


def _other_split(judge: Judge, held: Held, layout: Layout) -> str:
    """What can be said if the shards are split along another dimension than their label's."""
    if layout.ranges or layout.parts:
        return ""
    for a, b in itertools.combinations(range(len(layout.dims)), 2):
        dims = list(layout.dims)
        dims[a], dims[b] = dims[b], dims[a]
        other = dataclasses.replace(layout, dims=tuple(dims))
        with contextlib.suppress(ValueError):  # it does not fit the shape
            if not misshapen(held, other, judge.expected.shape):
                lead = f" The shapes fit layout {other}, and in that layout"
                if judge.agrees(held, other):
                    return f"{lead} it is right."
                return f"{lead} {of_values(judge, held, other, Subject('it'))}"
    return ""


def _relabellings(layout: Layout, shape: Shape) -> Iterator[tuple[str, Layout]]:
    """Layouts for which this one is easily mistaken."""
    if layout.partial:
        done = dataclasses.replace(layout, partial=(), reduction="sum")
        yield f"the {layout.reduction} has been carried out already", done
    if layout.mesh is not None:
        used = {*layout.partial, *itertools.chain(*layout.dims)}
        free = [axis for axis in layout.mesh.axes.values() if axis.size > 1 and axis not in used]
        free = free[:_MOST_AXES]
        for count, reduction in itertools.product(range(len(free) + 1), ("sum", "mean", "max")):
            for axes in itertools.combinations(free, count):
                partial = tuple(sorted((*layout.partial, *axes), key=lambda axis: -axis.stride))
                if partial:
                    pending = dataclasses.replace(layout, partial=partial, reduction=reduction)
                    yield f"a {reduction} over ranks is still pending", pending
    for dim, axes in enumerate(layout.dims):
        if len(axes) == 1 and not (layout.parts or layout.ranges):
            for count in range(2, min(shape[dim] // axes[0].size, _MOST_PARTS) + 1):
                parts = tuple((count,) if d == dim else None for d in range(len(shape)))
                yield f"dimension {dim} is strided", dataclasses.replace(layout, parts=parts)
