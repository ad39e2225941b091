"""The checker's view of stacked float64 blocks, which takes nothing from the bus.

A tensor is cut along dimension 0, and `across` ways along one other. So it consists of stretches of
`run` elements, which belong to `across` neighbouring blocks in turn. Arrays of floats are flat.
"""

from __future__ import annotations

import numba
import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import READ, at, compile_once, helper, kernel


@helper
def _start(block: int, offset: int, size: int, across: int, run: int) -> int:
    """Where in the tensor lies the stretch at `offset` in a block of `size` elements."""
    return (block // across * size + offset) * across + block % across * run


@kernel
def total(rows: Array, order: Array, across: int, run: int, out: Array) -> None:
    """The tensor of which block b is the sum of the rows `order[:, b]`, in that order."""
    terms, blocks = order.shape
    size = out.size // blocks
    for index in range(terms):
        for block in range(blocks):
            if (order[index, block] + 1) * size > rows.size:
                raise IndexError("a row is out of bounds")
            for offset in range(0, size, run):
                term = at(rows, order[index, block] * size + offset)
                place = at(out, _start(block, offset, size, across, run))
                for i in range(run):
                    place[i] = place[i] + term[i] if index else term[i]


@kernel
def same(rows: Array, blocks: int, across: int, run: int, whole: Array) -> bool:
    """Whether the rows are the tensor's blocks in order, bit for bit."""
    size, differing = whole.size // blocks, np.int64(0)
    for block in range(blocks):
        for offset in range(0, size, run):
            held = at(rows, block * size + offset)
            due = at(whole, _start(block, offset, size, across, run))
            for i in range(run):
                differing |= np.float64(held[i]).view(np.int64) ^ np.float64(due[i]).view(np.int64)
    return bool(differing == 0)


compile_once(same, READ, numba.intp, numba.intp, numba.intp, READ)
