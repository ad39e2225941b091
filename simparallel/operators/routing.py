"""Moves routed tokens between the rows in which they travel and their experts' slots.

Each of several sources has `counts[e]` rows for expert e, one expert after another. Splitting the
experts cuts those rows unevenly, so they reach the experts' ranks in an uneven all-to-all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from simparallel.graph import Rule, Value
from simparallel.graph.rule import Parts
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, Site, int_tuple

_ROWS, _SLOTS = "azc", "fayc"


class _Routing(Operator):
    """Rows are (source, row, width), and slots (expert, source, slot, width).

    A strategy describes the slots, of which every expert has as many as the fullest needs.
    """

    counts: tuple[int, ...]

    public = False
    positional = exact = True
    ndims = range(2, 3)

    def __post_init__(self) -> None:
        self.normalise(counts=int_tuple(self.counts, "counts"))
        if min(self.counts, default=0) < 1:
            raise ValueError(f"Each expert needs at least one row, not {self.counts}.")

    @property
    def edges(self) -> Shape:
        return (0, *itertools.accumulate(self.counts))

    def _rule(self, text: str) -> Rule:
        sizes = {"f": len(self.counts), "y": max(self.counts), "z": self.edges[-1]}
        tied = {"z": Parts("f", self.edges)}
        return Rule(text, whole="y", tied=tied, sizes=sizes, device_order="fac", strategy=_SLOTS)

    def _filled(self) -> Array:
        """For references: which slots of each expert hold a row."""
        return np.arange(max(self.counts)) < np.array(self.counts)[:, None]

    def _pairs(self, rows: Array, slots: Array, first: int) -> Iterator[tuple[Array, Array]]:
        """For kernels: the rows and the filled slots of each of a rank's experts."""
        start = 0
        for own, count in zip(slots, self.counts[first:]):
            yield rows[:, start : start + count], own[:, :count]
            start += count

    @staticmethod
    def _counts(draw: Draw, experts: int) -> Shape:
        pattern = [draw.integer(1, 3) for _ in range(3)]
        return tuple(itertools.islice(itertools.cycle(pattern), experts))


class ToSlots(_Routing):
    """Rows to slots. Those that are left over hold zeros."""

    def rule(self, rows: Value) -> Rule:
        return self._rule(f"{_ROWS}->{_SLOTS}")

    def reference(self, rows: Array) -> Array:
        filled = self._filled()
        slots = np.zeros((len(rows), *filled.shape, rows.shape[2]), rows.dtype)
        slots[:, filled] = rows
        return slots.swapaxes(0, 1)

    def kernel(self, rows: Array, slots: Array, at: Site) -> None:
        slots.fill(0)
        for source, target in self._pairs(rows, slots, at.offset(1)[0]):
            target[...] = source

    def gradient(self, rows: Value, slots: Value, dout: Value) -> Value:
        found: Value = FromSlots(self.counts)(dout)
        return found

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        counts = cls._counts(draw, draw.size())
        return cls(counts), [(shape[0], sum(counts), shape[1])]


class FromSlots(_Routing):
    """The filled slots, as rows."""

    def rule(self, slots: Value) -> Rule:
        return self._rule(f"{_SLOTS}->{_ROWS}")

    def reference(self, slots: Array) -> Array:
        return slots.swapaxes(0, 1)[:, self._filled()]

    def kernel(self, slots: Array, rows: Array, at: Site) -> None:
        for target, source in self._pairs(rows, slots, at.offset(0)[0]):
            target[...] = source

    def gradient(self, slots: Value, rows: Value, dout: Value) -> Value:
        found: Value = ToSlots(self.counts)(dout)
        return found

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        counts = cls._counts(draw, shape[0])
        return cls(counts), [(*shape, max(counts), draw.size())]
