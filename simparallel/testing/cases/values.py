"""The data of generated cases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.checking.data import SIGNED, spaced
from simparallel.dtypes import checked, is_float
from simparallel.host.buffers import frozen
from simparallel.host.types import Array


def revealing(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    dtype: Any = np.float32,
    low: Any = SIGNED.low,
    high: Any = SIGNED.high,
) -> Array:
    """A read-only array on which faults show, with values in [low, high).

    Floats are spread over the range in random order, so none is near another or, by default,
    near 0, and both signs occur. Integers and booleans are uniform, and the bounds of integers
    may differ by column.
    """
    dtype = checked(dtype)
    array: Array
    if dtype.kind == "b":
        array = rng.random(shape) < 0.5
    elif is_float(dtype):
        array = spaced(rng, shape, low, high)
    else:
        array = rng.integers(np.ceil(low).astype(int), np.ceil(high).astype(int), shape)
    return frozen(np.array(array, dtype))


def tied(array: Array, low: Any = -np.inf, high: Any = np.inf) -> Array:
    """Rounded to halves where that stays in [low, high), so that there are ties and zeros."""
    rounded = np.round(array.astype(float) * 2) / 2
    inside = (low <= rounded) & (rounded < high)
    return frozen(np.array(np.where(inside, rounded, array), array.dtype))


def masked(array: Array, seed: int) -> Array:
    """With -inf in about a quarter of its places, as scores have before a softmax."""
    hidden = np.random.default_rng(seed).random(array.shape) < 0.25
    return frozen(np.array(np.where(hidden, -np.inf, array), array.dtype))


def sprinkled(array: Array, values: Sequence[float], seed: int) -> Array:
    """With `values`, such as NaN and infinity, in random places."""
    found = array.copy()
    found.put(np.random.default_rng(seed).integers(array.size, size=len(values)), values)
    return frozen(found)


def repeated(array: Array, count: int) -> Array:
    """`count` micro-batches. Floats are drawn a little towards their mean, so no two are equal."""
    pull = array.mean(dtype=float) - array if is_float(array.dtype) else 0
    parts = [array + pull * part / 64 if np.any(pull) else array for part in range(count)]
    return frozen(np.concatenate([part.astype(array.dtype) for part in parts]))
