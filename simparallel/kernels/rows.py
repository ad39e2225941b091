"""The arithmetic of the bus, for shards that are rows of one array."""

from __future__ import annotations

from simparallel.host.types import Array
from simparallel.kernels.jit import at, kernel


@kernel
def add(parts: Array, rows: Array, out: Array) -> None:
    """Row g of `out` is the sum of the rows `parts[:, g]`, in that order. Both arrays are flat."""
    members, groups = parts.shape
    size = out.size // groups
    for member in range(members):
        for group in range(groups):
            term, total = at(rows, parts[member, group] * size), at(out, group * size)
            for i in range(size):
                total[i] = total[i] + term[i] if member else term[i]
