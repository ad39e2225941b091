"""exp and tanh without calls or branches. They are within 1 and 3 ulps."""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from simparallel.kernels import compiler
from simparallel.kernels.compiler import FUSED
from simparallel.kernels.jit import helper
from simparallel.kernels.scalars import exp, tanh

__all__ = ["exp", "tanh"]

# log(2) in two parts, of which the first is short enough for its multiples to be exact.
_LOG2_HIGH, _LOG2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_TAYLOR = tuple([1 / math.factorial(n) for n in range(13, 1, -1)])
_NARROW_LOG2 = np.float32(0.693359375), np.float32(math.log(2) - 0.693359375)
_NARROW_TAYLOR = tuple([np.float32(c) for c in _TAYLOR[-7:]])


def _reduced(x: float) -> tuple[Any, float]:
    """k and m such that exp(x) = 2**k * (1 + m), with |m| below 0.42."""
    k = np.rint(x * (1 / _LOG2_HIGH))
    r = (x - k * _LOG2_HIGH) - k * _LOG2_LOW
    c = _TAYLOR
    series = ((((c[0] * r + c[1]) * r + c[2]) * r + c[3]) * r + c[4]) * r + c[5]
    series = (((((series * r + c[6]) * r + c[7]) * r + c[8]) * r + c[9]) * r + c[10]) * r + c[11]
    return np.int64(np.int32(k)), r + r * r * series


def _two_to(k: int) -> float:
    return np.int64((k + 1023) << 52).view(np.float64)


def _exp(x: Any) -> Any:
    wide = np.float64(x)
    inside = wide if wide > -746.0 else -746.0
    k, m = _reduced(inside if inside < 710.0 else 710.0)
    # In two steps, since 2**k itself may be out of range.
    result = (1 + m) * _two_to(k >> 1) * _two_to(k - (k >> 1))
    return result if wide == wide else wide


def _narrow_exp(x: Any) -> Any:
    """The same in float32, which has twice the lanes and needs half the terms."""
    real = np.float32
    # A product that underflows is slow on Intel's processors, and masked scores are many.
    inside = (x if x < real(89) else real(89)) if x > real(-104) else real(0)
    k = np.rint(inside * real(1 / _LOG2_HIGH))
    r, c = (inside - k * _NARROW_LOG2[0]) - k * _NARROW_LOG2[1], _NARROW_TAYLOR
    series = (((((c[0] * r + c[1]) * r + c[2]) * r + c[3]) * r + c[4]) * r + c[5]) * r + c[6]
    half = np.int32(np.int32(k) >> 1)
    first = np.int32((half + 127) << 23).view(np.float32)
    second = np.int32((np.int32(k) - half + 127) << 23).view(np.float32)
    result = (real(1) + (r + r * r * series)) * first * second
    return result if x > real(-104) else real(0) if x == x else x


def _tanh(x: Any) -> Any:
    wide = np.float64(x)
    k, m = _reduced(2 * abs(wide) if abs(wide) < 20.0 else 40.0)
    grown = _two_to(k) * m + (_two_to(k) - 1)
    return math.copysign(grown / (grown + 2), wide) if wide == wide else wide


# The order of operations matters here, so they may be fused but not reordered.
helper(_reduced, FUSED)
helper(_two_to, FUSED)
compiler.inline(exp, lambda x: _narrow_exp if x == numba.float32 else _exp, FUSED)
compiler.inline(tanh, lambda x: _tanh, FUSED)
