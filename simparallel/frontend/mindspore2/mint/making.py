"""`mint`'s functions that make tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT32, INT64
from simparallel.frontend import ops
from simparallel.frontend.mindspore2.mint.arguments import in_dtype
from simparallel.frontend.mindspore2.mint.shapes import broadcast_to
from simparallel.operators.base import int_tuple
from simparallel.tracing.tensor import Tensor

_NAMES = """
    arange clone eye full full_like ones ones_like zeros zeros_like
"""
__all__ = _NAMES.split()


def full(size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    if isinstance(fill_value, Tensor):
        return broadcast_to(in_dtype(fill_value, dtype), int_tuple(size, "size"))
    kind = Tensor(fill_value).dtype if dtype is None else dtype
    return ops.Fill()(kind, int_tuple(size, "size"), fill_value)


def zeros(size: Any, *, dtype: Any = None) -> Any:
    return full(size, 0.0 if dtype is None else 0, dtype=dtype)


def ones(size: Any, *, dtype: Any = None) -> Any:
    return full(size, 1.0 if dtype is None else 1, dtype=dtype)


def full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return full(input.shape, fill_value, dtype=input.dtype if dtype is None else dtype)


def zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return in_dtype(ops.ZerosLike()(input), dtype)


def ones_like(input: Any, *, dtype: Any = None) -> Any:
    return in_dtype(ops.OnesLike()(input), dtype)


def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    bounds = [x.asnumpy().item() if isinstance(x, Tensor) else x for x in (start, end, step)]
    bounds = [0, bounds[0], bounds[2]] if end is None else bounds
    kind = FLOAT32 if any(isinstance(x, float) for x in bounds) else INT64
    return Tensor(np.arange(*bounds), kind if dtype is None else dtype)


def eye(n: int, m: int | None = None, dtype: Any = None) -> Any:
    return Tensor(np.eye(n, m), FLOAT32 if dtype is None else dtype)


def clone(input: Any) -> Any:
    return ops.Mul()(input, Tensor(1, input.dtype))
