"""What `x[key]` takes, with NumPy's meaning, in terms of StridedSlice, Reshape and one Gather."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from simparallel.errors import Unsupported
from simparallel.host.types import Shape
from simparallel.operators.slicing import StridedSlice


class Selection(NamedTuple):
    """Apply `slicing`, reshape to `shape`, gather `indices` along `axis`, and transpose to `order`.

    A step that is not needed is None.
    """

    slicing: StridedSlice | None
    shape: Shape
    indices: Any
    axis: int
    order: Shape | None


def select(key: Any, whole: Shape, tensor: type) -> Selection:
    """A key holds ints, slices, None, `...` and at most one list, array or `tensor` of integers."""
    items = [_item(item, tensor) for item in (key if isinstance(key, tuple) else (key,))]
    if sum(isinstance(item, (tensor, np.ndarray)) for item in items) > 1:
        raise Unsupported("Indexing with several arrays is not supported; use ops.GatherNd.")
    picks: list[range] = []
    shape: list[int] = []
    indices, axis = None, 0
    for item in _spelled_out(items, len(whole)):
        if item is None:
            shape.append(1)
            continue
        dim = len(picks)
        if isinstance(item, int):
            index = int(_from_start(np.array(item), dim, whole))
            picks.append(range(index, index + 1))
            continue
        if not isinstance(item, slice):
            indices = _from_start(item, dim, whole) if isinstance(item, np.ndarray) else item
            axis, item = len(shape), slice(None)
        picks.append(range(whole[dim])[item])
        shape.append(len(picks[-1]))
    if 0 in shape:
        raise ValueError(f"The key {key!r} leaves nothing of a tensor of shape {whole}.")
    order = None
    # NumPy puts the array's dimensions first if anything stands between it and an int.
    places = [i for i, item in enumerate(items) if isinstance(item, (tensor, np.ndarray, int))]
    if indices is not None and axis and indices.ndim and places[-1] - places[0] >= len(places):
        stop, ndim = axis + indices.ndim, len(shape) - 1 + indices.ndim
        order = (*range(axis, stop), *range(axis), *range(stop, ndim))
    return Selection(_slicing(picks, whole), tuple(shape), indices, axis, order)


def _slicing(picks: list[range], whole: Shape) -> StridedSlice | None:
    if picks == [range(size) for size in whole]:
        return None
    # A stop of -1 would count from the end.
    stops = [pick.stop if pick.stop >= 0 else -size - 1 for pick, size in zip(picks, whole)]
    starts, steps = [pick.start for pick in picks], [pick.step for pick in picks]
    return StridedSlice(begin=tuple(starts), end=tuple(stops), strides=tuple(steps))


def _item(item: Any, tensor: type) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    found: Any = item if isinstance(item, tensor) else np.asarray(item)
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
