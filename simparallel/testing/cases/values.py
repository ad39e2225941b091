"""The data of generated cases."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.checking.data import SIGNED, spaced
from simparallel.graph.dtypes import checked, is_float
from simparallel.host.buffers import Array, frozen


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
