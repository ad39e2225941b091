"""Reusable memory. Fresh pages cost more than most kernels that fill them."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np

from simparallel.host.types import Array

# Below this many bytes the system allocator already reuses memory.
POOLED = 1 << 18
_ALIGNMENT = 64


class _Lease:
    """Owns a buffer for as long as any array views it, then hands it back."""

    def __init__(self, raw: Array, size: int, free: list[Array]) -> None:
        self._raw, self._free = raw, free
        address = raw.ctypes.data
        self.__array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address + -address % _ALIGNMENT, False),
            "version": 3,
        }

    def __del__(self) -> None:
        self._free.append(self._raw)


class Buffers:
    """A pool of uninitialised arrays. A buffer is reused only once nothing refers to it."""

    def __init__(self) -> None:
        # Without it, the system's allocator is left to reuse memory.
        self.pooling = True
        self._free: dict[int, list[Array]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < POOLED:
            return np.empty(shape, dtype)
        if not self.pooling:
            return aligned(shape, dtype)
        free = self._free[size]
        try:
            raw = free.pop()
        except IndexError:
            raw = np.empty(size + _ALIGNMENT, np.uint8)
        return np.asarray(_Lease(raw, size, free)).view(dtype).reshape(shape)

    def release(self) -> None:
        """Return the idle buffers to the system."""
        for free in self._free.values():
            free.clear()


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that starts on a cache line."""
    count = math.prod(shape)
    raw = np.empty(count + _ALIGNMENT, dtype)
    skipped = -raw.ctypes.data % _ALIGNMENT // dtype.itemsize
    return raw[skipped : skipped + count].reshape(shape)


def frozen(array: Array) -> Array:
    """The same array, made read-only."""
    array.setflags(False)  # type: ignore[call-arg]  # by keyword it takes twice as long
    return array
