"""Judges a run in the given dtypes, of code that a run in float64 has found right.

What is left to find is what only those dtypes cause: an overflow, an underflow, a cancellation or
a kernel for one dtype. Rounding is no such fault, even where it flips a ReLU or a maximum.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT64, DType, is_float, limits
from simparallel.host.types import Array
from simparallel.judging.doubts import rms
from simparallel.judging.expectation import relative_tolerance
from simparallel.judging.judge import Judge

# How many times the reference's own error in these dtypes the ranks may be off.
_MARGIN = 4


@np.errstate(all="ignore")
def lenient(judge: Judge, dtype: DType, unsharded: Array | None, ranks: int) -> Judge:
    """A judge that asks for a third of the digits, and for no more than the reference keeps.

    `unsharded` is the reference's result in the given dtypes, if it can run in them.
    """
    expectation, key = judge.expectation, judge.key
    expected = judge.expected.astype(FLOAT64)
    narrow = expected if unsharded is None else unsharded.astype(FLOAT64)
    ignored = ~(np.isfinite(expected) & np.isfinite(narrow))
    moved, lost = expectation.furthest(key, dtype), np.where(ignored, 0, np.abs(narrow - expected))
    if not is_float(judge.expected.dtype):
        return dataclasses.replace(judge, ignored=np.asarray((moved > 0) | (lost > 0)))
    roundoff, size = limits(dtype)[0], np.where(ignored, 0, np.abs(expected))
    cancelled = expectation.spread(key, dtype) / roundoff
    # A jump hits other elements on the ranks than in the reference, so it counts for all.
    smooth = relative_tolerance(dtype, ranks) * size + 32 * roundoff * cancelled
    jump = max(_largest_beyond(moved, smooth), _largest_beyond(lost, smooth))
    spare = roundoff ** (1 / 3) * (size + np.minimum(cancelled, rms(size)))
    spare += _MARGIN * lost + 2 * jump
    return dataclasses.replace(judge, ignored=np.asarray(ignored), spare=spare)


def _largest_beyond(errors: Any, bounds: Any) -> float:
    return float(np.where(np.isfinite(errors) & (errors > bounds), errors, 0).max(initial=0))
