"""Runs one kernel on stacked shards, taking the ranks in turn inside compiled code."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from simparallel.bus import Shards
from simparallel.bus.stack import Rows, Stack, numbered
from simparallel.dtypes import FLOAT32, FLOAT64
from simparallel.host import threads
from simparallel.host.buffers import Buffers
from simparallel.host.types import Array
from simparallel.planner.program import Compute, Slot

# Multiply-adds in a matrix product cost about this many times less than visiting an element.
DENSE_SPEEDUP = 16
# A task of several ranks has this many times the work that is worth a thread.
_TASK = 4


def run(instruction: Compute, held: dict[Slot, Shards], buffers: Buffers) -> bool:
    """Run an instruction, and say so, if its operands are all Stacks of one float dtype.

    Its kernel must have an `in_turn` form. `KernelCall` runs every other instruction.
    """
    op, dtype = instruction.node.op, instruction.writes[0].dtype
    kernel = getattr(op.kernel, "in_turn", None)
    if kernel is None or not (dtype is FLOAT64 or dtype is FLOAT32):
        return False
    blocks, holdings, outputs, work = [], [], [], 0
    for slot in instruction.reads:
        shards = held[slot]
        if type(shards) is not Stack or slot.dtype is not dtype:
            return False
        blocks.append(shards.block)
        holdings.append(shards.rows)
        work += slot.size
    rows, workers, picks = shared_rows(instruction.placement.sites, *holdings)
    for slot in instruction.writes:
        if slot.tiling is None or slot.dtype is not dtype:
            return False
        outputs.append(buffers.empty((len(workers),) + slot.tiling.local, dtype))
        work += slot.size
    if op.linear:
        work += instruction.writes[0].size * instruction.node.rule.terms // DENSE_SPEEDUP
    if op.positional:
        kernel = partial(kernel, shape=instruction.reads[0].shape)
    if work < threads.WORTH_A_THREAD:
        kernel(op, picks, *blocks, *outputs)
    else:
        threads.run_all(kernel, _tasks(op, picks, blocks, outputs, work), work)
    for slot, block in zip(instruction.writes, outputs):
        held[slot] = Stack(block, rows)
    return True


def _tasks(
    op: Any, picks: Array, blocks: list[Array], outputs: list[Array], work: int
) -> list[tuple[Any, ...]]:
    count = max(1, len(picks) * _TASK * threads.WORTH_A_THREAD // work)
    turns = [slice(start, start + count) for start in range(0, len(picks), count)]
    return [(op, picks[x], *blocks, *[out[x] for out in outputs]) for x in turns]


@lru_cache(maxsize=1024)
def shared_rows(sites: Rows, *operands: Rows) -> tuple[Rows, Rows, Array]:
    """Each rank's row of a result, a rank that computes each row, and the rows that those read."""
    keys = list(zip(sites, *operands))
    rows, workers = numbered(keys)
    return rows, workers, np.array([keys[worker][1:] for worker in workers], np.int64)
