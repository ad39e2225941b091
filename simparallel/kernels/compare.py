"""The checker's first look at a result: one pass, and no temporary array."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import READ, compile_once, helper, kernel

_NORMAL = float(np.finfo(np.float64).smallest_normal)


@helper
def _bits(number: float) -> Any:
    return np.float64(number).view(np.int64)


@helper
def _number(bits: int) -> Any:
    return np.int64(bits).view(np.float64)


@kernel
def scan(
    actual: Array, expected: Array, sizes: Array, relative: float, floor: float
) -> tuple[float, float, int]:
    """The largest error and size, and how many errors are not plainly within their bounds.

    An infinite or NaN error or size counts as such a doubt, and is left to the caller.
    """
    # Intel's processors take a hundred times as long over a subnormal, which float64's floor is.
    floor = floor if floor >= _NORMAL else 0.0
    # Floats that are not negative are ordered as their bits are, and that maximum is vectorised.
    worst, peak, doubts = 0, 0, 0
    for i in range(actual.size):
        error, size = abs(actual[i] - expected[i]), abs(sizes[i])
        doubts += not ((error <= relative * size + floor) & (error + size < 1e308))
        worst = max(worst, _bits(error))
        peak = max(peak, _bits(size))
    return _number(worst), _number(peak), doubts


compile_once(scan, READ, READ, READ, numba.float64, numba.float64)
