"""The methods that MindSpore 2 adds to Tensor, or gives another meaning."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from simparallel import dtypes
from simparallel.frontend import ops
from simparallel.frontend.mindspore2 import functional, functions, mint, primitives
from simparallel.tracing import release
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import active

# Those of `mint` that are no methods, or not in its form, or that Tensor has as they are.
_NOT_FROM_MINT = """
    abs arange cat concat eye full full_like masked_fill ones ones_like reshape stack swapaxes
    zeros zeros_like
"""
_OTHER_WORDS = {"axis": "dim", "keepdims": "keepdim", "keep_dims": "keepdim"}
_CASTS = {"float": "float32", "half": "float16", "double": "float64", "int": "int32"}
_CASTS |= {"long": "int64", "bool": "bool", "short": "int16"}


def _older(name: str) -> Callable[..., Any]:
    method: Callable[..., Any] = inspect.unwrap(getattr(Tensor, name))
    return method


def _is_compiled() -> bool:
    """MindSpore 2's compiler still gives some methods the meaning that they had in 1.7."""
    return release.compiled.get() and active() is not None


def _either_words(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `mint`, which also takes NumPy's names for its arguments."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{_OTHER_WORDS.get(key, key): x for key, x in kwargs.items()})

    return method


def _listed(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int) else arguments


def _transpose(x: Tensor, *axes: Any, **dims: int) -> Any:
    if dims or (len(axes) == 2 and not (_is_compiled() and x.ndim == 2)):
        return mint.transpose(x, *axes, **dims)
    return _older("transpose")(x, *axes)


def _extreme(name: str) -> Callable[..., Any]:
    def method(x: Tensor, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        """Along one dimension, PyTorch's form gives the indices too."""
        by_words = bool(kwargs.keys() - {"dim", "keepdim"})
        by_place = bool(args) and (len(args) > 2 or _is_compiled() or not isinstance(args[0], int))
        numpy_form = by_words or by_place
        if return_indices:
            return _either_words(getattr(mint, name))(x, *args, **kwargs)
        return (_older(name) if numpy_form else getattr(mint, name))(x, *args, **kwargs)

    return method


def _sum(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    by_place = len(args) > 1 and not isinstance(args[1], bool)
    if by_place or kwargs.keys() & {"axis", "keepdims", "initial"}:
        given = kwargs.get("dtype", args[1] if len(args) > 1 else None)
        wide = x if given is not None or dtypes.is_float(x.dtype) else x.astype(dtypes.INT64)
        return _older("sum")(wide, *args, **kwargs)
    return mint.sum(x, *args, **kwargs)


def _deviation(name: str) -> Callable[..., Any]:
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        torch_form = kwargs.keys() & {"dim", "correction", "keepdim"}
        return (getattr(mint, name) if torch_form else _older(name))(x, *args, **kwargs)

    return method


def _cumsum(x: Tensor, *args: Any, dim: int | None = None, **kwargs: Any) -> Any:
    return _older("cumsum")(x, *(args if dim is None else (dim,)), **kwargs)


def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return functions.argmin(x, dim, keepdim)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return functions.sort(x, dim, descending)


def _flatten(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "order" in kwargs or (args and isinstance(args[0], str)):
        return functions.flatten(x, *args, **{"start_dim": 0, **kwargs})
    return mint.flatten(x, *args, **kwargs)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Any:
    return mint.clamp(x, min, max)


def _gather(x: Tensor, first: Any, second: Any) -> Any:
    """(dim, index) as in PyTorch, or (indices, axis)."""
    if isinstance(first, int):
        return mint.gather(x, first, second)
    return primitives.Gather()(x, first, second)


def _getitem(x: Tensor, key: Any) -> Any:
    """Several arrays of indices, side by side at the start of a key, pick single elements."""
    items = key if isinstance(key, tuple) else (key,)
    arrays = [item for item in items if isinstance(item, list | np.ndarray | Tensor)]
    if len(arrays) < 2 or any(a is not b for a, b in zip(arrays, items)):
        return _older("__getitem__")(x, key)
    points = [item if isinstance(item, Tensor) else Tensor(item) for item in arrays]
    if any(point.dtype.kind not in "iu" for point in points):
        return _older("__getitem__")(x, key)
    shape = np.broadcast_shapes(*[point.shape for point in points])
    columns = [
        mint.broadcast_to(mint.where(point < 0, point + size, point), shape).astype(dtypes.INT64)
        for point, size in zip(points, x.shape)
    ]
    picked = ops.GatherNd()(x, mint.stack(columns, -1))
    return picked[(*[slice(None)] * len(shape), *items[len(arrays) :])]


def _divide(x: Any, y: Any) -> Any:
    whole = not any(isinstance(item, Tensor) and dtypes.is_float(item.dtype) for item in (x, y))
    x, y = map(primitives.as_float, (x, y)) if whole else (x, y)
    return _older("__truediv__")(x, y) if isinstance(x, Tensor) else _older("__rtruediv__")(y, x)


def _cast(dtype: str) -> Callable[[Tensor], Any]:
    return lambda x: x.astype(np.dtype(dtype))


METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: _either_words(getattr(mint, name))
        for name in mint.__all__
        if name not in _NOT_FROM_MINT.split()
    },
    **{name: _cast(dtype) for name, dtype in _CASTS.items()},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _deviation(name) for name in ("std", "var")},
    "__getitem__": _getitem,
    "__rtruediv__": lambda x, other: _divide(other, x),
    "__truediv__": _divide,
    "addcmul": functions.addcmul,
    "argmin": _either_words(_argmin),
    "argsort": functions.argsort,
    "broadcast_to": lambda x, *shape: mint.broadcast_to(x, _listed(shape)),
    "clip": _clip,
    "contiguous": lambda x: x,
    "copy": mint.clone,
    "cumsum": _cumsum,
    "detach": ops.stop_gradient,
    "dim": lambda x: x.ndim,
    "expand": lambda x, *shape: mint.broadcast_to(x, _listed(shape)),
    "flatten": _flatten,
    "gather": _gather,
    "gather_elements": mint.gather,
    "item": lambda x: x.asnumpy().item(),
    "log_softmax": _either_words(functional.log_softmax),
    "numel": lambda x: x.size,
    "numpy": Tensor.asnumpy,
    "permute": lambda x, *dims: mint.permute(x, _listed(dims)),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "softmax": _either_words(mint.softmax),
    "sort": _either_words(_sort),
    "split": _either_words(lambda x, split_size, dim=0: mint.split(x, split_size, dim)),
    "squeeze": lambda x, *axes, axis=None: mint.squeeze(x, _listed(axes) if axes else axis),
    "sum": _sum,
    "t": lambda x: x.T,
    "tile": lambda x, *dims: mint.tile(x, _listed(dims)),
    "to": lambda x, dtype: x.astype(dtype),
    "tolist": lambda x: x.asnumpy().tolist(),
    "topk": functions.topk,
    "transpose": _transpose,
    "type_as": lambda x, other: x.astype(other.dtype),
    "view_as": lambda x, other: x.reshape(other.shape),
    "where": lambda x, condition, y: mint.where(condition, x, y),
}
