"""Functions of numbers that scalars may call. This module does not load Numba.

In a kernel they are replaced by those of `vectorised`, because the C library's would keep the
loop around them from using vector instructions.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def exp(x: Any) -> Any:
    return np.exp(x if type(x) is np.float32 else np.float64(x))


def tanh(x: Any) -> Any:
    return np.tanh(np.float64(x))
