"""The standard collectives on a Stack: all groups at once, in a few array operations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from simparallel import kernels
from simparallel.bus import collectives
from simparallel.bus.bus import Collective
from simparallel.bus.stack import Rows, Stack, numbered
from simparallel.host.buffers import Buffers
from simparallel.host.threads import run_all
from simparallel.host.types import Array
from simparallel.layout.layout import Groups

# These copy more often, and on one thread. Past this many elements that outweighs the Python saved.
MOST_ELEMENTS = 1 << 16


@dataclass(slots=True)
class _Meeting:
    """Which rows meet. Groups that contribute the same rows count once.

    `parts[member, group]` is a row of the input. Ranks find their result in the row given by
    `shared` if it is their group's, by `own` if it is a member's, and by `sliced` after a slice.
    """

    parts: Array
    shared: Rows
    own: Rows
    sliced: Rows


def carry(collective: Collective, stack: Stack, buffers: Buffers) -> tuple[Stack, int] | None:
    """As `Bus.carry`. None unless all ranks take part, and cuts are even.

    Of large stacks it takes only those that a kernel sums.
    """
    kind, groups, bounds, block = collective.kind, collective.groups, collective.bounds, stack.block
    if collective.routes or kind == "broadcast" or not block.size:
        return None
    by_kernel = collective.reduction == "sum" and block.dtype.char in "fd"
    if block.size > MOST_ELEMENTS and not (by_kernel and kind == "all_reduce"):
        return None
    meeting, size, divided = _meeting(groups, stack.rows), len(groups[0]), collective.divided
    if meeting is None:
        return None
    if bounds and (type(bounds) is not range or bounds[-1] != block.shape[divided + 1]):
        return None
    if kind == "slice":
        return Stack(_cut(block, divided, size), meeting.sliced), 0
    received = block.nbytes // len(block) * (size - 1) * len(groups)
    if kind == "all_gather":
        wholes = _join(block.take(meeting.parts, 0), collective.joined)
        return Stack(wholes, meeting.shared), received * size
    if kind == "all_to_all":
        pieces = _cut(block.take(meeting.parts.ravel(), 0), divided, size)
        wholes = _join(pieces.reshape(size, -1, *pieces.shape[1:]), collective.joined)
        return Stack(wholes, meeting.own), received
    if by_kernel:
        totals = _sums(block, meeting.parts, buffers)
    else:
        totals = collectives.fold(collective.reduction, list(block.take(meeting.parts, 0)))
    if kind == "all_reduce":
        return Stack(totals, meeting.shared), 2 * received
    return Stack(_cut(totals, divided, size), meeting.own), received


@lru_cache(maxsize=1024)
def _meeting(groups: Groups, rows: Rows) -> _Meeting | None:
    size = len(groups[0])
    seats = {
        rank: (g, member) for g, ranks in enumerate(groups) for member, rank in enumerate(ranks)
    }
    if size < 2 or len(seats) != len(rows) or set(map(len, groups)) != {size}:
        return None
    contributed = [tuple(map(rows.__getitem__, group)) for group in groups]
    numbers, distinct = numbered(contributed)
    places = list(map(seats.__getitem__, range(len(rows))))
    parts = list(zip(*map(contributed.__getitem__, distinct)))
    return _Meeting(
        np.array(parts, np.intp),
        tuple([numbers[group] for group, _ in places]),
        tuple([numbers[group] * size + member for group, member in places]),
        tuple([row * size + member for row, (_, member) in zip(rows, places)]),
    )


def _sums(block: Array, parts: Array, buffers: Buffers) -> Array:
    totals = buffers.empty(parts.shape[1:] + block.shape[1:], block.dtype)
    operands, size = (parts, block.ravel(), totals.ravel()), block.size // len(block)
    chunk = collectives.CHUNK
    tasks = [(*operands, start, min(chunk, size - start)) for start in range(0, size, chunk)]
    run_all(kernels.rows.add, tasks, size * parts.size)
    return totals


def _cut(block: Array, dim: int, count: int) -> Array:
    """Each row becomes `count` rows: its equal pieces along one dimension."""
    shape, pieces = list(block.shape), block
    if dim:
        pieces = block.reshape(shape[0], math.prod(shape[1 : dim + 1]), count, -1)
        pieces = pieces.swapaxes(1, 2).copy()
    shape[0] *= count
    shape[dim + 1] //= count
    return pieces.reshape(shape)


def _join(parts: Array, dim: int) -> Array:
    """Row r is `parts[0, r]`, `parts[1, r]` and so on, concatenated along one dimension."""
    count, *shape = parts.shape
    if (runs := math.prod(shape[: dim + 1])) > 1:
        parts = parts.reshape(count, runs, -1).swapaxes(0, 1).copy()
    shape[dim + 1] *= count
    return parts.reshape(shape)
