"""`x[key]`, with NumPy's meaning, from StridedSlice, Reshape and one Gather."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.errors import Unsupported
from simparallel.frontend import ops
from simparallel.tracing.tensor import Tensor


def subscript(x: Tensor, key: Any) -> Any:
    """A key holds ints, slices, None, `...` and at most one list, array or tensor of integers."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    arrays = [i for i, item in enumerate(items) if isinstance(item, Tensor | np.ndarray)]
    if len(arrays) > 1:
        raise Unsupported("Indexing with several arrays is not supported; use ops.GatherNd.")
    # NumPy puts the array's dimensions first if anything stands between it and an int.
    chosen = [i for i, item in enumerate(items) if isinstance(item, Tensor | np.ndarray | int)]
    scattered = bool(chosen) and chosen[-1] - chosen[0] >= len(chosen)
    picks: list[range] = []
    shape: list[int] = []
    indices, axis = None, 0
    for item in _spelled_out(items, x.ndim):
        if item is None:
            shape.append(1)
            continue
        dim = len(picks)
        everything = range(x.shape[dim])
        if isinstance(item, int):
            index = int(_from_start(np.array(item), dim, x.shape))
            picks.append(range(index, index + 1))
            continue
        if not isinstance(item, slice):
            indices = item if isinstance(item, Tensor) else _from_start(item, dim, x.shape)
            axis, item = len(shape), slice(None)
        picks.append(everything[item])
        shape.append(len(picks[-1]))
    result = x
    if picks != list(map(range, x.shape)):
        if 0 in shape:
            raise ValueError(f"The key {key!r} leaves nothing of a tensor of shape {x.shape}.")
        # A stop of -1 would count from the end.
        bounds = [
            (p.start, p.stop if p.stop >= 0 else -n - 1, p.step) for p, n in zip(picks, x.shape)
        ]
        result = ops.StridedSlice()(x, *zip(*bounds))
    if result.shape != tuple(shape):
        result = result.reshape(tuple(shape))
    if indices is None:
        return result
    result = ops.Gather()(result, indices, axis)
    if scattered and axis and indices.ndim:
        taken = range(axis, axis + indices.ndim)
        result = result.transpose((*taken, *range(axis), *range(taken.stop, result.ndim)))
    return result


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    found = item if isinstance(item, Tensor) else np.asarray(item)
    if found.dtype.kind == "b":
        raise Unsupported("Indexing with booleans is not supported: the shape depends on the data.")
    if found.dtype.kind not in "iu":
        raise IndexError(f"A tensor is indexed by integers, slices, None and ..., not {item!r}.")
    return int(found) if isinstance(found, np.ndarray) and not found.ndim else found


def _spelled_out(items: list[Any], ndim: int) -> list[Any]:
    """The items with whole slices for the ellipsis, or for the dimensions after the last."""
    gaps = [i for i, item in enumerate(items) if item is ...]
    named = len([item for item in items if item is not None]) - len(gaps)
    if len(gaps) > 1:
        raise IndexError("An index can have only one ellipsis.")
    if named > ndim:
        raise IndexError(f"A tensor of {ndim} dimensions cannot take {named} indices.")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * (ndim - named), *items[gap + 1 :]]


def _from_start(indices: Any, dim: int, shape: tuple[int, ...]) -> Any:
    """Indices that are known now, with the negative ones counted from the end."""
    wrong = indices[(indices < -shape[dim]) | (indices >= shape[dim])]
    if wrong.size:
        raise IndexError(
            f"The index {wrong[0]} is outside dimension {dim} of a tensor of shape {shape}."
        )
    return indices.astype(np.int64) % shape[dim]
