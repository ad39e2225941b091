"""Tells batches apart, and joins them, whatever they are nested in."""

from __future__ import annotations

import copy
import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from simparallel.torch.twin import tensors
from simparallel.torch.twin.records import Digest, Input


def _fields(item: Any) -> dict[Any, Any] | None:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if dataclasses.is_dataclass(item):
        return dict(vars(item))
    return None


def _rebuilt(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, list | tuple):
        values = list(fields.values())
        return like._make(values) if hasattr(like, "_make") else type(like)(values)
    new = copy.copy(like)
    if hasattr(new, "data") and isinstance(new.data, dict):  # a UserDict's copy may share it
        new.data = dict(new.data)
    (new if isinstance(new, Mapping) else vars(new)).update(fields)  # type: ignore[union-attr]
    return new


def digest(batch: Any) -> Digest:
    if isinstance(batch, Tensor):
        return xxhash.xxh3_128_digest(
            tensors.digest(tensors.view(batch)) + str(batch.shape).encode()
        )
    if (fields := _fields(batch)) is not None:
        return xxhash.xxh3_128_digest(b"".join(map(digest, fields.values())))
    return xxhash.xxh3_128_digest(pickle.dumps(batch))


def describe(x: Tensor, most_rows: int | None = None) -> Input:
    rows = np.atleast_2d(tensors.view(x))[:most_rows]
    return Input(tuple(x.shape), digest(x), frozenset(map(tensors.digest, rows)))


def compact(batch: Any) -> Any:
    """A copy whose tensors are no views, since a pickle holds a view's whole storage."""
    if isinstance(batch, Tensor):
        return batch.detach().clone()
    fields = _fields(batch)
    if fields is None:
        return batch
    return _rebuilt(batch, {key: compact(value) for key, value in fields.items()})


def join(batches: Sequence[Any], dim: int = 0) -> Any:
    """One batch with the samples of all. Raises ValueError if they do not fit together."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Tensor | np.ndarray) and first.ndim > dim:
        shapes = {tuple(x.shape) for x in batches}
        if len({shape[:dim] + shape[dim:][1:] for shape in shapes}) > 1:
            raise ValueError(f"they have the shapes {' and '.join(map(str, sorted(shapes)))}")
        return (
            torch.cat(batches, dim) if isinstance(first, Tensor) else np.concatenate(batches, dim)
        )  # type: ignore[arg-type]
    if isinstance(first, list | tuple) and all(isinstance(x, str | int | float) for x in first):
        return type(first)(sample for batch in batches for sample in batch)
    fields = _fields(first)
    if fields is None:
        return first
    everyone = [_fields(batch) or {} for batch in batches]
    if any(other.keys() != fields.keys() for other in everyone):
        raise ValueError("they have different fields")
    return _rebuilt(first, {key: join([x[key] for x in everyone], dim) for key in fields})
