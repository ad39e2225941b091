"""What each collective does to one group's arrays. Reductions run in the group's order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from simparallel.host.buffers import Buffers, frozen
from simparallel.host.threads import for_each, run_all
from simparallel.host.types import Array

REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
_COMBINES = REDUCTIONS | {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
# A running sum of this many elements stays in a core's cache while the terms stream past.
CHUNK = 1 << 15


def reduce(parts: Sequence[Array], reduction: str, buffers: Buffers) -> Array:
    """((parts[0] + parts[1]) + parts[2]) + ..., rounded to the parts' dtype at each step."""
    if len(parts) == 1:
        return parts[0]

    total = buffers.empty(parts[0].shape, parts[0].dtype)
    flat, *terms = (array.reshape(-1) for array in (total, *parts))

    def combine(start: int) -> None:
        chunk = slice(start, start + CHUNK)
        fold(reduction, [term[chunk] for term in terms], flat[chunk])

    for_each(combine, range(0, total.size, CHUNK), total.size * len(parts))
    return frozen(total)


def fold(reduction: str, terms: Sequence[Array], out: Array | None = None) -> Array:
    """`reduce` of at least two terms, on this thread."""
    combine = _COMBINES[reduction]
    total: Array = combine(terms[0], terms[1], out=out)
    for index in range(2, len(terms)):
        combine(total, terms[index], out=total)
    return total


def cut(array: Array, dim: int, bounds: Sequence[int]) -> list[Array]:
    """Views of the intervals between `bounds` along one dimension."""
    lead = (slice(None),) * dim
    return [array[(*lead, slice(low, high))] for low, high in itertools.pairwise(bounds)]


class Copies:
    """Builds new shards from views of old ones; `finish` does the copying, on all threads."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._tasks: list[tuple[Sequence[Array], int, Array]] = []
        self._work = 0

    def join(self, parts: Sequence[Array], dim: int) -> Array:
        shape = list(parts[0].shape)
        shape[dim] = sum([part.shape[dim] for part in parts])
        out = self._buffers.empty(tuple(shape), parts[0].dtype)
        self._tasks.append((parts, dim, out))
        self._work += out.size
        return out

    def packed(self, view: Array) -> Array:
        return view if view.flags.c_contiguous else self.join([view], 0)

    def finish(self) -> None:
        run_all(np.concatenate, self._tasks, self._work)
        for _, _, out in self._tasks:
            frozen(out)
