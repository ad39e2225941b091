"""Compares every rank's shard with the right values, and says what went wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.checking import patterns
from simparallel.checking.compare import compare
from simparallel.checking.tolerance import largest_finite
from simparallel.errors import Mismatch
from simparallel.foreign.expectation import Expectation, coarsest
from simparallel.graph.dtypes import FLOAT32, FLOAT64, DType, is_float, limits
from simparallel.host.buffers import Array
from simparallel.layout import Layout, Shape
from simparallel.layout.names import show_ranks
from simparallel.reference import wide
from simparallel.runtime.sharded import combine

Held = Mapping[int, Array]
_MOST_PARTS, _MOST_AXES = 16, 4
# The roundoffs that must fit between neighbouring integers for a float to tell them apart.
_SPARE = 16
# An error beyond this is not put down to float32.
_SINGLE = 1e-3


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

    With `finite_only`, anything goes where infinity or NaN is expected.
    """

    expectation: Expectation
    key: Hashable
    dtypes: Sequence[DType] = ()
    exact: bool = False
    finite_only: bool = False

    def __post_init__(self) -> None:
        self.expected = self.expectation.values[self.key]

    def agrees(self, held: Held, layout: Layout) -> Finding | None:
        """None if a shape or a value is wrong."""
        if misshapen(held, layout, self.expected.shape):
            return None
        if not self.expected.size:
            return Finding(0.0, False, False)
        dtype, worst, shown, coarse = self._dtype(held), 0.0, True, False
        size = np.nan_to_num(np.abs(self.expected.astype(FLOAT64)), posinf=0)
        for copy in self._copies(held, layout):
            error, allowed, wrong = self._measure(copy, dtype, len(held))
            if wrong is not None:
                return None
            worst, shown = max(worst, error), shown and bool((size > allowed).any())
            if dtype is not None and dtype.itemsize == 2:
                coarse |= bool(0 < size.mean() <= np.mean(allowed) * len(held))
        return Finding(worst / (float(size.max()) or 1.0), shown, coarse)

    def require(self, held: Held, layout: Layout, what: str, **fields: Any) -> Finding:
        """Raises Mismatch, with these `fields`, unless the shards agree."""
        __tracebackhide__ = True
        shape = self.expected.shape
        layout.require_fit(shape, what[0].lower() + what[1:])
        if wrong := misshapen(held, layout, shape):
            rank, right = next(iter(wrong.items()))
            raise Mismatch(
                f"{what} has the wrong shape on {show_ranks(wrong)}: rank {rank} holds "
                f"{held[rank].shape}, but its shard of {shape} in layout {layout} is {right}."
                + self._other_split(held, layout),
                ranks=tuple(wrong),
                cause="shape",
                **fields,
            )
        if finding := self.agrees(held, layout):
            return finding
        raise self._mismatch(held, layout, what, fields)

    def unseen(self, held: Held, layout: Layout) -> list[int]:
        """Of shards that agree, the ranks of those that do so only by being tiny beside others."""
        dtype, ranks = self._dtype(held), set[int]()
        if dtype is None:
            return []
        expected = self.expected.astype(FLOAT64)
        for copy in self._copies(held, layout):
            allowed = self._measure(copy, dtype, len(held))[1]
            own = next(self.expectation.allowances(self.key, copy.whole, dtype, len(held)))
            if apart := compare(copy.whole.astype(FLOAT64), expected, own + copy.slack)[1]:
                shown = np.abs(expected) > allowed
                for group, at in zip(copy.holders, layout.selectors(expected.shape)):
                    # A lone element may well have cancelled.
                    if np.count_nonzero(expected[at][apart.wrong[at]]) > 1 and not shown[at].any():
                        ranks.update(group)
        return sorted(ranks)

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
                    return f"{lead} {self._mismatch(held, other, 'it', {})}"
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

    def _measure(self, copy: _Copy, dtype: DType | None, ranks: int) -> tuple[float, Any, Any]:
        """The largest error, what is allowed, and where it is exceeded, if anywhere."""
        actual, expected, allowed = copy.whole, wide(self.expected), 0.0
        with np.errstate(all="ignore"):
            if is_float(actual.dtype) or is_float(expected.dtype):
                actual, expected = (x.astype(FLOAT64, copy=False) for x in (actual, expected))
                if self.finite_only:
                    actual = np.where(np.isfinite(expected), actual, expected)
            bounds: Any = [0.0]
            if dtype is not None:
                bounds = self.expectation.allowances(self.key, actual, dtype, ranks)
            for bound in bounds:
                allowed = np.minimum(bound + copy.slack, self._most(copy.whole, dtype))
                error, difference = compare(actual, expected, allowed)
                if difference is None:
                    break
        return error, allowed, difference and difference.wrong

    def _most(self, actual: Array, dtype: DType | None) -> float:
        """A float that stands for an integer must round to it, if its type has the digits."""
        if dtype is None or (is_float(actual.dtype) and is_float(self.expected.dtype)):
            return np.inf
        peak = largest_finite(np.abs(self.expected.astype(FLOAT64)))
        return 0.5 if _SPARE * peak * limits(dtype)[0] < 1 else np.inf

    def _mismatch(self, held: Held, layout: Layout, what: str, fields: dict[str, Any]) -> Mismatch:
        dtype, selectors = self._dtype(held), layout.selectors(self.expected.shape)
        copies, ranks, first = list(self._copies(held, layout)), set[int](), None
        for copy in copies:
            _, allowed, wrong = self._measure(copy, dtype, len(held))
            if wrong is not None:
                first = first or (copy, allowed, wrong)
                ranks.update(*[g for g, at in zip(copy.holders, selectors) if wrong[at].any()])
        assert first is not None
        copy, allowed, wrong = first
        expected = wide(self.expected)
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.abs(copy.whole.astype(FLOAT64) - expected), nan=np.inf)
            cause = self._cause(held, layout, copies, copy, allowed)
        worst = np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)
        index, marker = tuple(map(int, worst)), np.zeros(wrong.shape, bool)
        marker[index] = True
        holder = next(g for g, at in zip(copy.holders, selectors) if marker[at].any())
        where = f"{'as the ' + layout.reduction + ' of' if layout.partial else 'on'}"
        limit = float(np.broadcast_to(allowed, wrong.shape)[index])
        return Mismatch(
            f"{what} differs on {show_ranks(sorted(ranks))}{': ' + cause if cause else ''}. "
            f"Worst element {list(index)}: {copy.whole[index]} {where} {show_ranks(holder)}, "
            f"expected {expected[index]} (allowed {limit:.1g}). "
            f"Wrong elements: {np.count_nonzero(wrong)} of {wrong.size}.",
            ranks=tuple(sorted(ranks)),
            index=index,
            cause=cause,
            **fields,
        )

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
        for label, candidate in _relabellings(layout, shape):
            with contextlib.suppress(ValueError):  # it does not fit the shape
                if (finding := self.agrees(held, candidate)) and finding.shown:
                    found = f"{label}, so it is right in layout {candidate}"
                    # Equal replicas that add up to the value may just as well be scaled wrongly.
                    if pattern and not causes and set(candidate.partial) > set(layout.partial):
                        return f"{pattern}; or else {found}"
                    return "; ".join([*causes, found])
        dtype = self._dtype(held)
        single = dtype == FLOAT64 and dataclasses.replace(self, dtypes=[FLOAT32]).agrees(
            held, layout
        )
        if single and single.error < _SINGLE:
            return "it is as close as float32 allows, so some work may be done in float32"
        return "; ".join(filter(None, [*causes, pattern]))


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
