"""Element types: which are floats, how they promote, and how finely they round."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from simparallel.errors import Unsupported
from simparallel.host.types import Array

DType = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


@cache
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def checked(dtype: Any) -> DType:
    """A supported dtype, in native byte order."""
    return dtype if dtype is FLOAT32 or dtype is FLOAT64 else _supported(np.dtype(dtype))


@lru_cache(maxsize=64)
def _supported(result: DType) -> DType:
    if result.kind in "iub" or (is_float(result) and result.itemsize <= 8):
        return result if result.isnative else result.newbyteorder("=")
    if result.kind in "cf":
        raise Unsupported(f"The dtype {result} is not supported.")
    raise TypeError(f"A tensor holds floats, integers or booleans, not {result}.")


def widened(dtype: DType) -> DType:
    """The dtype in a float64 check."""
    return FLOAT64 if dtype is FLOAT32 or is_float(dtype) else dtype


def computable(dtype: DType) -> DType:
    """The dtype that kernels use: 16-bit floats are computed in float32, then rounded."""
    return FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


@cache
def promote(*dtypes: DType) -> DType:
    """The widest float among them if there is one, as in MindSpore; otherwise NumPy's choice."""
    floats = {dtype for dtype in dtypes if is_float(dtype)}
    if not floats:
        return np.result_type(*dtypes)
    if len(floats) == 1:
        return floats.pop()
    return FLOAT64 if FLOAT64 in floats else FLOAT32


@cache
def limits(dtype: DType) -> tuple[float, float, float]:
    """A float type's unit roundoff, smallest positive number and largest finite number."""
    if dtype.name == "bfloat16":
        return 2.0**-8, 2.0**-133, (2 - 2.0**-7) * 2.0**127
    info = np.finfo(dtype)
    return float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)


def wide(array: Array) -> Array:
    """The array as the reference takes it."""
    if type(array) is ndarray and array.dtype is FLOAT64:
        return array
    return np.asarray(array, widened(array.dtype))
