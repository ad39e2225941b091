"""The verdict on shards: a Finding if they are right, or else Mismatch or Inconclusive."""

from __future__ import annotations

import math

import numpy as np

from simparallel.dtypes import FLOAT64, DType, is_float, limits, wide
from simparallel.errors import Inconclusive, Mismatch
from simparallel.host.types import Array
from simparallel.judging import causes, diagnosis, doubts
from simparallel.judging.compare import Difference, compare
from simparallel.judging.copies import Copy, Held, misshapen
from simparallel.judging.diagnosis import Subject
from simparallel.judging.judge import Finding, Judge
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks

# The roundoffs that a deep network or a long sum may lose in 16 bits.
_MOST_LOST = 64
# How many times its tolerance a lone number may lose by cancelling, unseen.
_MOST_CANCELLED = 32
# Fewer elements than this do not show how large their error typically is.
_SAMPLE = 16


def require(judge: Judge, held: Held, layout: Layout, subject: Subject) -> Finding:
    """Raises Mismatch unless the shards agree."""
    __tracebackhide__ = True
    shape, what = judge.expected.shape, subject.what
    layout.require_fit(shape, what[0].lower() + what[1:])
    if finding := judge.agrees(held, layout):
        return finding
    if misshapen(held, layout, shape):
        raise causes.of_shapes(judge, held, layout, subject)
    raise causes.of_values(judge, held, layout, subject)


def decide(judge: Judge, held: Held, layout: Layout, subject: Subject, remedy: str) -> Finding:
    """`require`, but what may be either rounding or a fault raises Inconclusive.

    `remedy` is the sentence that tells the caller how to find out.
    """
    __tracebackhide__ = True
    try:
        finding = require(judge, held, layout, subject)
    except Mismatch as error:
        if not (excuse := _excuse(judge, held, layout)):
            raise
        raise Inconclusive(f"{error} But {excuse}. {remedy}") from None
    if finding.shown and (doubt := _doubt(judge, held, layout, finding)):
        raise Inconclusive(f"{subject.what} {doubt}. {remedy}")
    return finding


@np.errstate(all="ignore")
def _excuse(judge: Judge, held: Held, layout: Layout) -> str:
    """Of shards that do not agree: why they may be right all the same, or ""."""
    dtype = judge.rounding(held)
    if dtype is None or misshapen(held, layout, judge.expected.shape):
        return ""
    copies = judge.copies(held, layout)
    if not (is_float(judge.expected.dtype) and is_float(copies[0].whole.dtype)):
        return ""
    if dtype.itemsize > 2:
        if _may_have_cancelled(judge, copies, dtype, len(held)):
            return "a sum that cancels can lose as much, and a lone number does not show its terms"
    elif _has_stalled(judge, copies, dtype) or (
        _is_noise(judge, copies, dtype, len(held)) and not causes.relabelled(judge, held, layout)
    ):
        return "in 16 bits a deep network or a long sum can lose as much"
    return ""


def _all_equal(copies: list[Copy]) -> bool:
    return all(np.array_equal(copy.whole, copies[0].whole) for copy in copies)


def _may_have_cancelled(judge: Judge, copies: list[Copy], dtype: DType, ranks: int) -> bool:
    if judge.expectation.measured or judge.expected.size > 1 or not _all_equal(copies):
        return False
    error, allowed, _ = judge.measure(copies[0], dtype, ranks)
    return bool(0 < error <= _MOST_CANCELLED * np.max(allowed))


def _has_stalled(judge: Judge, copies: list[Copy], dtype: DType) -> bool:
    roundoff = limits(dtype)[0]
    if judge.expectation.longest_sum(judge.key) * roundoff < 1 or not _all_equal(copies):
        return False
    return doubts.has_stalled(copies[0].whole, wide(judge.expected), roundoff)


def _is_noise(judge: Judge, copies: list[Copy], dtype: DType, ranks: int) -> bool:
    """Whether every copy is off alike, and as many roundings leave it."""
    roundoff, expected = limits(dtype)[0], wide(judge.expected)
    # The error of a sum grows with the root of its length.
    most = roundoff * min(_MOST_LOST, math.sqrt(judge.expectation.longest_sum(judge.key)))
    for copy in copies:
        _, allowed, difference = judge.measure(copy, dtype, ranks)
        if not difference or compare(copy.whole, copies[0].whole, 2 * allowed)[1]:
            return False  # replicas differ
        if not doubts.is_noise(copy.whole, expected, roundoff, most):
            return False
    return True


@np.errstate(all="ignore")
def _doubt(judge: Judge, held: Held, layout: Layout, finding: Finding) -> str:
    """Of shards that agree: why they may be wrong all the same, or ""."""
    dtype, ranks = judge.rounding(held), len(held)
    if dtype is None or not finding.error:
        return ""
    # Merely storing a right value costs a roundoff.
    if finding.coarse and finding.error > max(0.5 / ranks, limits(dtype)[0]):
        return (
            f"is off by {finding.error:.1%}. In 16 bits that may be rounding, or the share of "
            f"one of the {ranks} ranks"
        )
    for copy in judge.copies(held, layout):
        if dtype.itemsize == 2 and (excess := _excess(judge, copy, dtype, ranks)) > 1:
            return (
                f"is off by {excess:.1f} times what a few roundings to {dtype} explain. That "
                "may be many roundings, or a small fault"
            )
        if not judge.expectation.measured and (small := _unexplained(judge, copy, dtype, ranks)):
            index = diagnosis.worst_index(small)
            return (
                f"differs on {show_ranks(copy.holders_of(small.wrong, layout))} in "
                f"elements so small beside the others that it may be rounding: {list(index)} "
                f"is {small.actual[index]}, expected {small.expected[index]}"
            )
    return ""


def _errors(judge: Judge, copy: Copy) -> tuple[Array, Array]:
    """Each element's size and signed error. Both are zero where it is not finite."""
    expected = judge.expected.astype(FLOAT64)
    finite = np.isfinite(expected)
    return np.where(finite, np.abs(expected), 0), np.where(finite, copy.whole - expected, 0)


def _excess(judge: Judge, copy: Copy, dtype: DType, ranks: int) -> float:
    """The typical error, as a multiple of the usual one. Not every element can be unlucky."""
    expectation, (size, error) = judge.expectation, _errors(judge, copy)
    if size.size < _SAMPLE:
        return 0.0
    roundoff, smallest, _ = limits(dtype)
    roundings = 1 + math.sqrt(ranks) / 2
    if expectation.measured and not doubts.is_outer_product(error):
        roundings += math.sqrt(expectation.longest_sum(judge.key)) / 2
    unit = np.maximum(roundoff * size, expectation.spread(judge.key, dtype)) + smallest
    return doubts.rms(error) / doubts.rms(roundings * unit + copy.slack)


def _unexplained(judge: Judge, copy: Copy, dtype: DType, ranks: int) -> Difference | None:
    """The elements that agree only by borrowing the size of larger ones, and should not."""
    size, error = _errors(judge, copy)
    own = next(judge.expectation.allowances(judge.key, copy.whole, dtype, ranks)) + copy.slack
    small = doubts.unexplained(size, np.abs(error), own, limits(dtype)[0]).reshape(size.shape)
    return Difference(copy.whole, wide(judge.expected), own, small) if small.any() else None
