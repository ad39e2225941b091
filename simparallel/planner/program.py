"""A Program is one step as data: kernel calls and collectives over slots."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from simparallel.bus import Cause, Collective, Event
from simparallel.dtypes import DType
from simparallel.graph import Node, Value
from simparallel.host.types import Shape
from simparallel.layout import Layout, Move, ways
from simparallel.layout.tiling import tiling
from simparallel.planner.placement import Placement

# The bytes of an array object, which outweigh the data of tiny shards on many ranks.
_PER_RANK = 128
# A program that needs fewer bytes than this, even if nothing is shared or released, is small.
SMALL = 1 << 24


def is_small(sizes: list[int], devices: int) -> bool:
    """Whether the memory of a program with slots of these sizes is not worth accounting for."""
    return devices * (8 * sum(sizes) + _PER_RANK * len(sizes)) < SMALL


class Slot:
    """A value in one layout: one array per rank. It has a `tiling` if its blocks are all equal."""

    __slots__ = ("dtype", "layout", "shape", "size", "tiling")

    def __init__(self, shape: Shape, dtype: DType, layout: Layout) -> None:
        self.shape, self.dtype, self.layout = shape, dtype, layout
        self.tiling = tiles = None if layout.ranges else tiling(shape, layout.splits)
        self.size = tiles.size if tiles else math.prod(shape)

    @property
    def distinct_bytes(self) -> int:
        """What this process holds of it, given that replicas share memory."""
        layout = self.layout
        data = self.size * self.dtype.itemsize * ways(layout.partial)
        return data + len(layout.ranks) * _PER_RANK


@dataclass(eq=False, slots=True)
class Compute:
    """Every rank runs the kernel of `node`, which may be part of an expansion."""

    node: Node
    placement: Placement
    reads: list[Slot]
    writes: list[Slot]


@dataclass(eq=False, slots=True)
class Transfer:
    """One move, from `reads[0]` to `writes[0]`."""

    move: Move
    collective: Collective
    cause: Cause
    reads: list[Slot]
    writes: list[Slot]

    def event(self) -> Event | None:
        """What the bus will record, if any rank sends anything."""
        if self.move.kind == "slice" or not self.collective.groups:
            return None
        size = self.move.elements(self.reads[0].shape) * self.reads[0].dtype.itemsize
        return self.collective.event(size, self.cause)


@dataclass(eq=False, slots=True)
class Moved:
    """For observers: `reads[1]` is `reads[0]` in another layout, as `cause` needed it."""

    cause: Cause
    reads: list[Slot]
    writes: ClassVar[tuple[()]] = ()


@dataclass(eq=False, slots=True)
class Finished:
    """For observers: a node of the graph is done."""

    node: Node
    placement: Placement
    inputs: list[Slot]
    outputs: list[Slot]
    writes: ClassVar[tuple[()]] = ()

    @property
    def reads(self) -> list[Slot]:
        return self.inputs + self.outputs


Mark = Moved | Finished
Instruction = Compute | Transfer | Mark


@dataclass(eq=False)
class Program:
    """`results` are in the order of the graph's."""

    instructions: list[Instruction]
    leaves: dict[Value, Slot]
    results: list[Slot]
    # The leaves, and all that is written.
    slots: list[Slot] = field(init=False)

    def __post_init__(self) -> None:
        self.slots = slots = list(self.leaves.values())
        for instruction in self.instructions:
            slots += instruction.writes

    def sizes(self) -> list[int]:
        """The elements of each slot."""
        return [slot.size for slot in self.slots]

    @cached_property
    def releases(self) -> list[list[Slot]]:
        """For each instruction, the slots that die with it."""
        needed, releases = set(self.results), []
        for instruction in reversed(self.instructions):
            dead = {*instruction.reads, *instruction.writes} - needed
            releases.append(list(dead))
            needed |= dead
        return releases[::-1]

    def peak_bytes(self) -> int:
        """About the most memory that the simulation of one step holds."""
        leaves = set(self.leaves.values())
        live = peak = sum([slot.distinct_bytes for slot in leaves])
        sizes = {}
        for instruction, released in zip(self.instructions, self.releases):
            for slot in instruction.writes:
                sizes[slot] = slot.distinct_bytes
                live += sizes[slot]
            peak = max(peak, live)
            for slot in released:
                live -= sizes.get(slot, 0)
        return peak
