"""Measures shards against the right values, within the tolerance of code that is not ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel.dtypes import FLOAT64, DType, is_float, limits, wide
from simparallel.host.types import Array
from simparallel.judging.compare import Difference, compare
from simparallel.judging.copies import Copy, Held, copies_of, misshapen
from simparallel.judging.expectation import Expectation, coarsest
from simparallel.judging.tolerance import largest_finite
from simparallel.layout import Layout

# The roundoffs that must fit between neighbouring integers for a float to tell them apart.
_SPARE = 16


class Finding(NamedTuple):
    """What is known of shards that agree."""

    # The worst error, as a share of the largest value.
    error: float
    # Whether any element stood out from its tolerance.
    shown: bool
    # Whether rounding could hide one rank's share.
    coarse: bool


class Measure(NamedTuple):
    """A copy's largest error, what each element is allowed, and where that is exceeded."""

    error: float
    allowed: Any
    difference: Difference | None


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
        dtype, ranks = self.rounding(held), len(held)
        size = np.nan_to_num(np.abs(self.expected.astype(FLOAT64)), posinf=0)
        worst, shown, coarse = 0.0, True, False
        for copy in copies_of(held, layout, size.shape, dtype):
            error, allowed, difference = self.measure(copy, dtype, ranks)
            if difference:
                return None
            worst = max(worst, error)
            shown = shown and bool((size > allowed).any())
            if dtype is not None and dtype.itemsize == 2:
                coarse |= bool(0 < size.mean() <= np.mean(allowed) * ranks)
        return Finding(worst / (float(size.max()) or 1.0), shown, coarse)

    def rounding(self, held: Held) -> DType | None:
        """The type whose rounding is allowed for; None if the values must be equal."""
        own = [self.expected.dtype, *{shard.dtype for shard in held.values()}]
        if self.exact or coarsest(own) is None:
            return None
        return coarsest([*own, *self.dtypes])

    def copies(self, held: Held, layout: Layout) -> list[Copy]:
        return list(copies_of(held, layout, self.expected.shape, self.rounding(held)))

    def measure(self, copy: Copy, dtype: DType | None, ranks: int) -> Measure:
        """Tries the cheapest bound first: the later ones run the reference again."""
        actual, expected = copy.whole, wide(self.expected)
        if is_float(actual.dtype) or is_float(expected.dtype):
            actual, expected = (x.astype(FLOAT64, copy=False) for x in (actual, expected))
        if self.ignored is not None:
            actual = np.where(self.ignored, expected, actual)
        bounds: Any = [0.0]
        if dtype is not None:
            bounds = self.expectation.allowances(self.key, actual, dtype, ranks)
        most = self._most(copy.whole, dtype)
        for bound in bounds:
            allowed = np.minimum(bound + copy.slack, most) + self.spare
            error, difference = compare(actual, expected, allowed)
            if difference is None:
                break
        return Measure(error, allowed, difference)

    def _most(self, actual: Array, dtype: DType | None) -> float:
        """A float that stands for an integer must round to it, if its type has the digits."""
        if dtype is None or (is_float(actual.dtype) and is_float(self.expected.dtype)):
            return np.inf
        peak = largest_finite(np.abs(self.expected.astype(FLOAT64)))
        return 0.5 if _SPARE * peak * limits(dtype)[0] < 1 else np.inf
