"""Compares every rank's shard with the right values, and says what went wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.dtypes import FLOAT32, FLOAT64, DType, is_float, limits, wide
from simparallel.errors import Inconclusive, Mismatch
from simparallel.host.types import Array, Shape
from simparallel.judging import diagnosis, doubts, patterns
from simparallel.judging.compare import Difference, compare
from simparallel.judging.diagnosis import Subject
from simparallel.judging.expectation import Expectation, coarsest
from simparallel.judging.tolerance import largest_finite
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks
from simparallel.sharded.array import combine

Held = Mapping[int, Array]
_MOST_PARTS, _MOST_AXES = 16, 4
# The roundoffs that must fit between neighbouring integers for a float to tell them apart.
_SPARE = 16
# An error beyond this is not put down to float32.
_SINGLE = 1e-3
# The roundoffs that a deep network or a long sum may lose in 16 bits.
_MOST_LOST = 64
# Fewer elements than this do not show how large their error typically is.
_SAMPLE = 16


class Finding(NamedTuple):
    """Of shards that agree: the worst error as a share of the largest value; whether any element
    stood out from its tolerance; and whether rounding could hide one rank's share.
    """

    error: float
    shown: bool
    coarse: bool


class _Copy(NamedTuple):
    """One replica of the whole tensor, with the ranks behind each block."""

    whole: Array
    holders: tuple[tuple[int, ...], ...]
    slack: Any


@dataclasses.dataclass
class Judge:
    """Judges shards of one expected tensor. `dtypes` also took part in computing them.

    Anything goes in the elements that are `ignored`, and each may be off by a further `spare`.
    """

    expectation: Expectation
    key: Hashable
    dtypes: Sequence[DType] = ()
    exact: bool = False
    ignored: Array | None = None
    spare: Any = 0.0

    def __post_init__(self) -> None:
        self.expected = self.expectation.values[self.key]

    @np.errstate(all="ignore")
    def agrees(self, held: Held, layout: Layout) -> Finding | None:
        """None if a shape or a value is wrong."""
        if misshapen(held, layout, self.expected.shape):
            return None
        if not self.expected.size:
            return Finding(0.0, shown=False, coarse=False)
        dtype, worst, shown, coarse = self._dtype(held), 0.0, True, False
        size = np.nan_to_num(np.abs(self.expected.astype(FLOAT64)), posinf=0)
        for copy in self._copies(held, layout):
            error, allowed, difference = self._measure(copy, dtype, len(held))
            if difference:
                return None
            worst, shown = max(worst, error), shown and bool((size > allowed).any())
            if dtype is not None and dtype.itemsize == 2:
                coarse |= bool(0 < size.mean() <= np.mean(allowed) * len(held))
        return Finding(worst / (float(size.max()) or 1.0), shown, coarse)

    def require(self, held: Held, layout: Layout, subject: Subject) -> Finding:
        """Raises Mismatch unless the shards agree."""
        __tracebackhide__ = True
        shape, what = self.expected.shape, subject.what
        layout.require_fit(shape, what[0].lower() + what[1:])
        if wrong := misshapen(held, layout, shape):
            rank, right = next(iter(wrong.items()))
            raise Mismatch(
                f"{what} has the wrong shape on {show_ranks(wrong)}: rank {rank} holds "
                f"{held[rank].shape}, but its shard of {shape} in layout {layout} is {right}."
                + self._other_split(held, layout),
                ranks=tuple(wrong),
                cause="shape",
                phase=subject.phase,
                step=subject.step,
            )
        if finding := self.agrees(held, layout):
            return finding
        raise self._mismatch(held, layout, subject)

    def decide(self, held: Held, layout: Layout, subject: Subject, remedy: str) -> Finding:
        """`require`, but what may be either rounding or a fault raises Inconclusive.

        `remedy` is the sentence that tells the caller how to find out.
        """
        __tracebackhide__ = True
        try:
            finding = self.require(held, layout, subject)
        except Mismatch as error:
            if not self._could_be_rounding(held, layout):
                raise
            raise Inconclusive(
                f"{error} But in 16 bits a deep network or a long sum can lose as much. {remedy}"
            ) from None
        if finding.shown and (doubt := self._doubt(held, layout, finding)):
            raise Inconclusive(f"{subject.what} {doubt}. {remedy}")
        return finding

    @np.errstate(all="ignore")
    def _could_be_rounding(self, held: Held, layout: Layout) -> bool:
        """Of shards that do not agree. 16 bits have no digits to spare for many roundings."""
        dtype, shape = self._dtype(held), self.expected.shape
        if dtype is None or dtype.itemsize > 2 or misshapen(held, layout, shape):
            return False
        copies = list(self._copies(held, layout))
        if not (is_float(self.expected.dtype) and is_float(copies[0].whole.dtype)):
            return False
        roundoff, expected, first = limits(dtype)[0], wide(self.expected), copies[0].whole
        longest = self.expectation.longest_sum(self.key)
        equal = all(np.array_equal(copy.whole, first) for copy in copies)
        if equal and longest * roundoff >= 1 and doubts.has_stalled(first, expected, roundoff):
            return True
        # The error of a sum grows with the root of its length.
        most = roundoff * min(_MOST_LOST, math.sqrt(longest))
        for copy in copies:
            _, allowed, difference = self._measure(copy, dtype, len(held))
            if not difference or compare(copy.whole, first, 2 * allowed)[1]:
                return False  # replicas differ
            if not doubts.is_noise(copy.whole, expected, roundoff, most):
                return False
        return not self._relabelled(held, layout)

    @np.errstate(all="ignore")
    def _doubt(self, held: Held, layout: Layout, finding: Finding) -> str:
        """Of shards that agree: why they may be wrong all the same, or ""."""
        dtype, ranks = self._dtype(held), len(held)
        if dtype is None or not finding.error:
            return ""
        # Merely storing a right value costs a roundoff.
        if finding.coarse and finding.error > max(0.5 / ranks, limits(dtype)[0]):
            return (
                f"is off by {finding.error:.1%}. In 16 bits that may be rounding, or the share of "
                f"one of the {ranks} ranks"
            )
        for copy in self._copies(held, layout):
            if dtype.itemsize == 2 and (excess := self._excess(copy, dtype, ranks)) > 1:
                return (
                    f"is off by {excess:.1f} times what a few roundings to {dtype} explain. That "
                    "may be many roundings, or a small fault"
                )
            if not self.expectation.measured and (small := self._unexplained(copy, dtype, ranks)):
                index = diagnosis.worst_index(small)
                return (
                    f"differs on {show_ranks(self._holders(copy, layout, small.wrong))} in "
                    f"elements so small beside the others that it may be rounding: {list(index)} "
                    f"is {small.actual[index]}, expected {small.expected[index]}"
                )
        return ""

    def _errors(self, copy: _Copy) -> tuple[Array, Array]:
        """Each element's size and signed error. Both are zero where it is not finite."""
        expected = self.expected.astype(FLOAT64)
        finite = np.isfinite(expected)
        return np.where(finite, np.abs(expected), 0), np.where(finite, copy.whole - expected, 0)

    def _excess(self, copy: _Copy, dtype: DType, ranks: int) -> float:
        """The typical error, as a multiple of the usual one. Not every element can be unlucky."""
        size, error = self._errors(copy)
        if size.size < _SAMPLE:
            return 0.0
        roundoff, smallest, _ = limits(dtype)
        roundings = 1 + math.sqrt(ranks) / 2
        if self.expectation.measured and not doubts.is_outer_product(error):
            roundings += math.sqrt(self.expectation.longest_sum(self.key)) / 2
        unit = np.maximum(roundoff * size, self.expectation.spread(self.key, dtype)) + smallest
        return doubts.rms(error) / doubts.rms(roundings * unit + copy.slack)

    def _unexplained(self, copy: _Copy, dtype: DType, ranks: int) -> Difference | None:
        """The elements that agree only by borrowing the size of larger ones, and should not."""
        size, error = self._errors(copy)
        own = next(self.expectation.allowances(self.key, copy.whole, dtype, ranks)) + copy.slack
        small = doubts.unexplained(size, np.abs(error), own, limits(dtype)[0]).reshape(size.shape)
        return Difference(copy.whole, wide(self.expected), own, small) if small.any() else None

    def _holders(self, copy: _Copy, layout: Layout, marked: Array) -> list[int]:
        """The ranks behind the marked elements of a copy."""
        ranks: list[int] = []
        for group, selector in zip(copy.holders, layout.selectors(marked.shape)):
            if marked[selector].any():
                ranks += group
        return ranks

    def _other_split(self, held: Held, layout: Layout) -> str:
        """What can be said if the shards are split along another dimension than their label's."""
        pairs = itertools.combinations(range(len(layout.dims)), 2)
        for a, b in () if layout.ranges or layout.parts else pairs:
            dims = list(layout.dims)
            dims[a], dims[b] = dims[b], dims[a]
            other = dataclasses.replace(layout, dims=tuple(dims))
            with contextlib.suppress(ValueError):  # it does not fit the shape
                if not misshapen(held, other, self.expected.shape):
                    lead = f" The shapes fit layout {other}, and in that layout"
                    if self.agrees(held, other):
                        return f"{lead} it is right."
                    return f"{lead} {self._mismatch(held, other, Subject('it'))}"
        return ""

    def _dtype(self, held: Held) -> DType | None:
        """The type whose rounding is allowed for; None if the values must be equal."""
        own = [self.expected.dtype, *{shard.dtype for shard in held.values()}]
        if self.exact or coarsest(own) is None:
            return None
        return coarsest([*own, *self.dtypes])

    def _copies(self, held: Held, layout: Layout) -> Iterator[_Copy]:
        shape, blocks = self.expected.shape, dict(zip(layout.ranks, layout.blocks))
        selectors = layout.selectors(shape)
        groups: list[list[tuple[int, ...]]] = [[] for _ in selectors]
        for group in layout.groups(layout.partial):
            groups[blocks[group[0]]].append(group)
        dtype = self._dtype(held)
        sums = dtype is not None and layout.partial and layout.reduction in ("sum", "mean")
        for holders in zip(*groups):
            terms = [[wide(held[rank]) for rank in group] for group in holders]
            parts = [combine(group, layout.reduction) for group in terms]
            whole = np.empty(shape, np.result_type(*{part.dtype for part in parts}))
            slack: Any = np.zeros(shape) if sums else 0.0
            for selector, part, summed in zip(selectors, parts, terms):
                whole[selector] = part
                if sums:  # each term was rounded once when it was stored
                    total = combine([np.abs(x) for x in summed], layout.reduction)
                    slack[selector] = limits(dtype)[0] * np.nan_to_num(total, posinf=0)
            yield _Copy(whole, holders, slack)

    def _measure(
        self, copy: _Copy, dtype: DType | None, ranks: int
    ) -> tuple[float, Any, Difference | None]:
        """The largest error, what is allowed, and where it is exceeded, if anywhere."""
        actual, expected, allowed = copy.whole, wide(self.expected), 0.0
        if is_float(actual.dtype) or is_float(expected.dtype):
            actual, expected = (x.astype(FLOAT64, copy=False) for x in (actual, expected))
        if self.ignored is not None:
            actual = np.where(self.ignored, expected, actual)
        bounds: Any = [0.0]
        if dtype is not None:
            bounds = self.expectation.allowances(self.key, actual, dtype, ranks)
        for bound in bounds:
            allowed = np.minimum(bound + copy.slack, self._most(copy.whole, dtype)) + self.spare
            error, difference = compare(actual, expected, allowed)
            if difference is None:
                break
        return error, allowed, difference

    def _most(self, actual: Array, dtype: DType | None) -> float:
        """A float that stands for an integer must round to it, if its type has the digits."""
        if dtype is None or (is_float(actual.dtype) and is_float(self.expected.dtype)):
            return np.inf
        peak = largest_finite(np.abs(self.expected.astype(FLOAT64)))
        return 0.5 if _SPARE * peak * limits(dtype)[0] < 1 else np.inf

    @np.errstate(all="ignore")
    def _mismatch(self, held: Held, layout: Layout, subject: Subject) -> Mismatch:
        dtype, copies = self._dtype(held), list(self._copies(held, layout))
        ranks, faulty = set[int](), []
        for copy in copies:
            _, allowed, difference = self._measure(copy, dtype, len(held))
            if difference:
                ranks.update(self._holders(copy, layout, difference.wrong))
                faulty.append((copy, allowed, difference.wrong))
        first, allowed, wrong = faulty[0]

        def holder(index: tuple[int, ...]) -> str:
            marked = np.zeros(wrong.shape, bool)
            marked[index] = True
            where = f"as the {layout.reduction} of" if layout.partial else "on"
            return f"{where} {show_ranks(self._holders(first, layout, marked))}"

        shown = Difference(first.whole, wide(self.expected), allowed, wrong)
        cause = self._cause(held, layout, copies, first, allowed)
        return diagnosis.of_held(subject, shown, ranks, cause, holder)

    def _relabelled(self, held: Held, layout: Layout) -> tuple[str, Layout] | None:
        """A layout in which the shards would be right, and what that says of them."""
        for label, candidate in _relabellings(layout, self.expected.shape):
            with contextlib.suppress(ValueError):  # it does not fit the shape
                if (finding := self.agrees(held, candidate)) and finding.shown:
                    return label, candidate
        return None

    def _cause(
        self, held: Held, layout: Layout, copies: list[_Copy], copy: _Copy, allowed: Any
    ) -> str:
        shape, causes = self.expected.shape, []
        selectors = layout.selectors(shape)
        for other in copies:
            apart = compare(other.whole, copy.whole, 2 * allowed)[1]
            if apart:
                block = next(i for i, at in enumerate(selectors) if apart.wrong[at].any())
                low, high = sorted([copy.holders[block][0], other.holders[block][0]])
                causes.append(f"replicas differ, as on ranks {low} and {high}")
                break
        pattern = patterns.cause(copy.whole, self.expected, allowed, layout)
        if relabelled := self._relabelled(held, layout):
            label, candidate = relabelled
            found = f"{label}, so it is right in layout {candidate}"
            # Equal replicas that add up to the value may just as well be scaled wrongly.
            if pattern and not causes and set(candidate.partial) > set(layout.partial):
                return f"{pattern}; or else {found}"
            return "; ".join([*causes, found])
        if self._dtype(held) == FLOAT64:
            single = dataclasses.replace(self, dtypes=[FLOAT32]).agrees(held, layout)
            if single and single.error < _SINGLE:
                return "it is as close as float32 allows, so some work may be done in float32"
        if pattern:
            causes.append(pattern)
        return "; ".join(causes)


def misshapen(held: Held, layout: Layout, shape: Shape) -> dict[int, Shape]:
    """The ranks whose shards have the wrong shape, lowest first, with the right one."""
    shapes = layout.shapes(shape)
    places = sorted(zip(layout.ranks, layout.blocks))
    return {rank: shapes[block] for rank, block in places if held[rank].shape != shapes[block]}


def _relabellings(layout: Layout, shape: Shape) -> Iterator[tuple[str, Layout]]:
    """Layouts for which this one is easily mistaken."""
    if layout.partial:
        yield (
            f"the {layout.reduction} has been carried out already",
            dataclasses.replace(layout, partial=(), reduction="sum"),
        )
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
