"""exp and tanh in float64, without calls or branches. They are within 1 and 3 ulps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from simparallel.kernels.scalars import exp, tanh

__all__ = ["exp", "tanh"]

# The order of operations matters here, so they may be fused but not reordered.
_OPTIONS = {
    "fastmath": {"contract"},
    "error_model": "numpy",
    "forceinline": True,
    "no_cfunc_wrapper": True,
}
# log(2) in two parts, of which the first is short enough for its multiples to be exact.
_LOG2_HIGH, _LOG2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_TAYLOR = tuple([1 / math.factorial(n) for n in range(13, 1, -1)])


@register_jitable(**_OPTIONS)
def _reduced(x: float) -> tuple[Any, float]:
    """k and m such that exp(x) = 2**k * (1 + m), with |m| below 0.42."""
    k = np.rint(x * (1 / _LOG2_HIGH))
    r = (x - k * _LOG2_HIGH) - k * _LOG2_LOW
    c = _TAYLOR
    series = ((((c[0] * r + c[1]) * r + c[2]) * r + c[3]) * r + c[4]) * r + c[5]
    series = (((((series * r + c[6]) * r + c[7]) * r + c[8]) * r + c[9]) * r + c[10]) * r + c[11]
    return np.int64(np.int32(k)), r + r * r * series


@register_jitable(**_OPTIONS)
def _two_to(k: int) -> float:
    return np.int64((k + 1023) << 52).view(np.float64)


@overload(exp, jit_options=_OPTIONS, strict=False)
def _exp(x: Any) -> Callable[[Any], Any]:
    def compiled(x: Any) -> Any:
        wide = np.float64(x)
        inside = wide if wide > -746.0 else -746.0
        k, m = _reduced(inside if inside < 710.0 else 710.0)
        # In two steps, since 2**k itself may be out of range.
        result = (1 + m) * _two_to(k >> 1) * _two_to(k - (k >> 1))
        return result if wide == wide else wide

    return compiled


@overload(tanh, jit_options=_OPTIONS, strict=False)
def _tanh(x: Any) -> Callable[[Any], Any]:
    def compiled(x: Any) -> Any:
        wide = np.float64(x)
        k, m = _reduced(2 * abs(wide) if abs(wide) < 20.0 else 40.0)
        grown = _two_to(k) * m + (_two_to(k) - 1)
        return math.copysign(grown / (grown + 2), wide) if wide == wide else wide

    return compiled
