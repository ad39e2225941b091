"""Values for operands: short to print, free of ties, and exact as terms of a pending sum."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from simparallel.dtypes import is_float
from simparallel.host.types import Array, Shape
from simparallel.layout import Layout
from simparallel.sharded.array import shard
from simparallel.testing.cases.draws import Source

# Small sizes leave ranks empty, and odd ones make shards uneven.
SIZES = (2, 4, 3, 4, 6, 5, 8, 6, 7, 1, 12)
# Floats are multiples of one over this.
FINEST = 4096


def generator(draw: Source) -> np.random.Generator:
    return np.random.default_rng(draw.below(1 << 16))


def distinct(draw: Source, shape: Shape, dtype: Any, low: float = -4, high: float = 4) -> Array:
    """Different values in about this range, none of them 0. Floats are no whole numbers.

    Some arrays have one sign only, on which padding with zeros shows.
    """
    rng, count = generator(draw), math.prod(shape)
    if np.dtype(dtype).kind == "b":
        return np.asarray(rng.random(shape) < draw.choice([0.5, 0.1, 0.9]))
    if low < 0 < high:
        low, high = draw.choice([(low, high)] * 4 + [(0, high), (low, 0)])
    if not is_float(np.dtype(dtype)):
        reach = count + 3
        pool = np.arange(-reach if low < 0 else 1, reach if high > 0 else 0)
        return rng.choice(pool[pool != 0], shape, replace=False).astype(dtype)
    cells = 4
    while (high - low) * cells < 2 * count + 2 and 2 * cells < FINEST:
        cells *= 2
    first = math.floor(low * cells)
    pool = np.arange(first, max(math.ceil(high * cells), first + 1))
    return np.asarray((rng.choice(pool, shape, replace=len(pool) < count) + 0.5) / cells, dtype)


def indices(draw: Source, shape: Shape, low: int, high: int, *, unique: bool) -> Array:
    """Integers from `low` to `high - 1`; different ones if `unique`, and there are enough."""
    repeats = not unique or high - low < math.prod(shape)
    return np.asarray(generator(draw).choice(np.arange(low, high), shape, replace=repeats))


def upstream(shape: Shape, dtype: Any) -> Array:
    """A result's gradient. It follows from the shape, so that a case can shrink."""
    count = math.prod(shape)
    order = np.random.default_rng(count).permutation(count)
    return np.asarray(((order % 16 + 1) * (-1.0) ** order).reshape(shape), dtype)


def terms(array: Array, layout: Layout) -> list[Array]:
    """What each rank holds. Pending terms have no more digits than the values have."""
    if is_float(array.dtype):
        scale = 1
        while scale <= FINEST:
            scaled = array.astype(float) * scale
            if np.all(scaled == np.rint(scaled)) and np.all(np.abs(scaled) < 2**31):
                held = [x / scale for x in shard(scaled.astype(np.int64), layout).shards]
                if all(np.array_equal(x.astype(array.dtype), x) for x in held):
                    return [np.asarray(x, array.dtype) for x in held]
                break
            scale *= 2
    return shard(array, layout).shards


def listed(array: Array) -> str:
    """Source for nested lists."""
    text = repr((array.astype(float) if is_float(array.dtype) else array).tolist())
    return re.sub("nan|inf", r'float("\g<0>")', text)
