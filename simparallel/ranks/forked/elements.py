"""The element types that NumPy lacks, such as bfloat16."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Foreign(NamedTuple):
    """Stands for a dtype of `ml_dtypes`, whose import would cost every rank half a second."""

    name: str
    itemsize: int
    kind: str = "V"

    def __str__(self) -> str:
        return self.name


def named(name: str, itemsize: int) -> np.dtype[Any] | Foreign:
    is_native = name.rstrip("0123456789") in ("bool", "int", "uint", "float", "complex")
    return np.dtype(name) if is_native and name != "complex32" else Foreign(name, itemsize)


def resolved(dtype: np.dtype[Any] | Foreign) -> np.dtype[Any]:
    """The dtype to compute in. One that nobody knows can still be moved."""
    if not isinstance(dtype, Foreign):
        return dtype
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, dtype.name, f"V{dtype.itemsize}"))
