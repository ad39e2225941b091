"""The arithmetic of the bus, for shards that are rows of one array."""

from __future__ import annotations

from typing import Any

from simparallel.host.types import Array
from simparallel.kernels.compiler import EXACT
from simparallel.kernels.jit import at, helper, kernel


def _in_order(a: Any, b: Any, c: Any, d: Any) -> Any:
    return ((a + b) + c) + d


helper(_in_order, EXACT)


@kernel
def add(parts: Array, rows: Array, out: Array, start: int, count: int) -> None:
    """Row g of `out` is the sum of the rows `parts[:, g]`, in that order. Both arrays are flat.

    It fills `count` elements of each row, from `start` on. Three terms at a time come from memory
    half again as fast as one.
    """
    members, groups = parts.shape
    size, singly = out.size // groups, 1 + (members - 1) % 3
    source = at(rows, start)
    for group in range(groups):
        total = at(out, group * size + start)
        for member in range(singly):
            term = at(source, parts[member, group] * size)
            for i in range(count):
                total[i] = total[i] + term[i] if member else term[i]
        for member in range(singly, members, 3):
            a = at(source, parts[member, group] * size)
            b = at(source, parts[member + 1, group] * size)
            c = at(source, parts[member + 2, group] * size)
            for i in range(count):
                total[i] = _in_order(total[i], a[i], b[i], c[i])
