"""MindSpore's dtype names. Each is a NumPy dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.errors import missing_name

float16, float32, float64 = map(np.dtype, ("float16", "float32", "float64"))
int8, int16, int32, int64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64"))
bool_ = np.dtype(bool)
half, single, double = float16, float32, float64


def dtype_to_nptype(dtype: Any) -> type:
    """The NumPy scalar type of a dtype."""
    kind: type = np.dtype(dtype).type
    return kind


def pytype_to_dtype(obj: Any) -> Any:
    """The dtype of a NumPy or a Python type."""
    return np.dtype(obj)


def __getattr__(name: str) -> Any:
    if name != "bfloat16":
        raise missing_name("dtype", name)
    try:
        import ml_dtypes
    except ImportError:
        raise ImportError("bfloat16 needs the ml_dtypes package: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)
