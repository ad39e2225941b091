"""`mint`'s reductions and orderings."""

from __future__ import annotations

from typing import Any

from simparallel.dtypes import BOOL, INT64
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import primitives
from simparallel.frontend.mindspore2.mint.arguments import axes_of, counted, in_dtype
from simparallel.frontend.mindspore2.mint.arithmetic import where
from simparallel.frontend.mindspore2.mint.shapes import transpose
from simparallel.tracing.tensor import Tensor

_NAMES = """
    all amax amin any argmax argmin argsort cumsum logsumexp max mean min prod sort std sum topk
    var
"""
__all__ = _NAMES.split()


def sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ops.ReduceSum(keepdim)(counted(input, dtype), axes_of(dim))


def prod(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ops.ReduceProd(keepdim)(counted(input, dtype), axes_of(dim))


def mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return ops.ReduceMean(keepdim)(in_dtype(input, dtype), axes_of(dim))


def cumsum(input: Any, dim: int, dtype: Any = None) -> Any:
    return ops.CumSum()(counted(input, dtype), dim)


def amax(input: Any, dim: Any = (), keepdim: bool = False) -> Any:
    return ops.ReduceMax(keepdim)(input, axes_of(dim))


def amin(input: Any, dim: Any = (), keepdim: bool = False) -> Any:
    return ops.ReduceMin(keepdim)(input, axes_of(dim))


def all(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.ReduceAll(keepdim)(in_dtype(input, BOOL), axes_of(dim))


def any(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.ReduceAny(keepdim)(in_dtype(input, BOOL), axes_of(dim))


def max(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The largest element; along `dim`, the values and their indices."""
    if isinstance(dim, Tensor):
        return primitives.Maximum()(input, dim)
    return amax(input) if dim is None else primitives.ArgMaxWithValue(dim, keepdim)(input)[::-1]


def min(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The smallest element; along `dim`, the values and their indices."""
    if isinstance(dim, Tensor):
        return primitives.Minimum()(input, dim)
    return amin(input) if dim is None else primitives.ArgMinWithValue(dim, keepdim)(input)[::-1]


def _position(kind: Any, x: Any, dim: int | None, keepdim: bool) -> Any:
    if dim is not None:
        return kind(dim, keepdim)(x)[0]
    return kind(0)(x.reshape(-1))[0].reshape((1,) * x.ndim if keepdim else ())


def argmax(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return _position(primitives.ArgMaxWithValue, input, dim, keepdim)


def argmin(input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return _position(primitives.ArgMinWithValue, input, dim, keepdim)


def var(input: Any, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Any:
    centred = input - mean(input, dim, keepdim=True)
    total = sum(centred * centred, dim, keepdim)
    return total / (input.size // total.size - correction)


def std(input: Any, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Any:
    return ops.Sqrt()(var(input, dim, correction=correction, keepdim=keepdim))


def logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    top = amax(ops.StopGradient()(input), dim, keepdim=True)
    top = where(ops.IsFinite()(top), top, 0)
    logs = ops.Log()(sum(ops.Exp()(input - top), dim, keepdim))
    return logs + top.reshape(logs.shape)


def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    last = transpose(input, dim, -1)
    values, indices = ops.TopK()(last if largest else -last, k)
    values = transpose(values if largest else -values, dim, -1)
    return values, transpose(indices, dim, -1).astype(INT64)


def sort(input: Any, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    values, indices = ops.Sort(dim, descending)(input)
    return values, indices.astype(INT64)


def argsort(input: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return sort(input, dim=dim, descending=descending)[1]
