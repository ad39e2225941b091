"""Arguments that many of `mint`'s functions take."""

from __future__ import annotations

from typing import Any

from simparallel.dtypes import INT64, is_float
from simparallel.operators.base import int_tuple


def in_dtype(x: Any, dtype: Any) -> Any:
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)


def axes_of(dim: Any) -> Any:
    return () if dim is None else int_tuple(dim, "dim")


def counted(x: Any, dtype: Any) -> Any:
    """Integers and booleans are added and multiplied in int64."""
    return in_dtype(x, INT64 if dtype is None and not is_float(x.dtype) else dtype)
