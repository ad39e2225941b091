"""How a tensor of indices names parts of a table. Gathers, scatters and segments share it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from simparallel import kernels
from simparallel.graph import letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Domain, dimension, fold


class Letters(NamedTuple):
    """The dimensions of a table, its indices and what they pick, for a rule.

    Indices point into the table's `addressed` dimensions, and `listed` ones run over them.
    """

    table: str
    indices: str
    picked: str
    addressed: str
    listed: str
    whole: str = ""


class Address(NamedTuple):
    """The meaning of an index.

    `form` is "slices" (an index picks a slice across `axis`), "elements" (it picks one element
    along `axis`; negative ones count from the end) or "points" (the last dimension of the indices
    holds coordinates in the table's first dimensions). `origin` is the index of the first slice.
    An index outside the table is an error unless `lenient`, and then it names nothing.
    """

    form: str = "slices"
    axis: int = 0
    origin: int = 0
    lenient: bool = False

    def span(self, ndim: int, indices: Shape) -> slice:
        """The addressed dimensions of a table that has `ndim`."""
        if self.form != "points":
            axis = dimension(self.axis, ndim)
            return slice(axis, axis + 1)
        if not indices or indices[-1] > ndim:
            raise ValueError(f"the last dimension of its indices must be from 1 to {ndim}")
        return slice(0, indices[-1])

    def letters(self, ndim: int, indices: Shape) -> Letters:
        table, span = letters(ndim), self.span(ndim, indices)
        whole = "z" if self.form == "points" else ""
        listed = "y" if self.form == "elements" else letters(len(indices) - len(whole), 1)
        picked = table[: span.start] + listed + table[span.stop :]
        own = picked if self.form == "elements" else listed + whole
        return Letters(table, own, picked, table[span], listed, whole)

    def domain(self, table: Shape, indices: Shape) -> Domain:
        """Indices that are valid in every addressed dimension."""
        return Domain(self.origin, self.origin + min(table[self.span(len(table), indices)]))

    def key(self, table: Shape, indices: Array) -> tuple[Any, ...]:
        """The NumPy index, for references. A lenient one expects a spare slice after the last."""
        span = self.span(len(table), indices.shape)
        own = indices.astype(np.int64) - self.origin
        sizes = np.array(table[span] if self.form == "points" else table[span.start])
        outside = (own < (-sizes if self.form == "elements" else 0)) | (own >= sizes)
        if self.lenient:
            own = np.where(outside, sizes, own)
        elif outside.any():
            raise self._error(table, indices, int(outside.argmax()))
        if self.form == "points":
            return tuple(np.moveaxis(own, -1, 0))
        if self.form == "slices":
            return (*[slice(None)] * span.start, own)
        grid = np.indices(indices.shape, sparse=True)
        return (*grid[: span.start], own, *grid[span.stop :])

    def locate(
        self, shard: Array, indices: Array, picked: Array, table: Shape, offset: Shape
    ) -> tuple[Array, Array, Array]:
        """A table's shard, the places in it and what they pick, as the kernels take them."""
        span = self.span(shard.ndim, indices.shape)
        bounds = _bounds(self.origin, table[span], offset[span], shard.shape[span])
        points = np.array(indices, np.int64).reshape(-1, bounds.shape[1])
        places, each = np.empty(len(points), np.int64), self.form == "elements"
        wrong = kernels.indexed.locate(points, bounds, each, places)
        if wrong >= 0 and not self.lenient:
            raise self._error(table, indices, wrong)
        rows = fold(shard, span.start, span.stop)
        count = indices.shape[span.start] if each else len(places)
        shape = (rows.shape[0], count, rows.shape[2])
        return rows, places.reshape(shape if each else (1, count, 1)), picked.reshape(shape)

    def _error(self, table: Shape, indices: Array, position: int) -> IndexError:
        span = self.span(len(table), indices.shape)
        dim = span.start + position % (span.stop - span.start)
        return IndexError(
            f"The index {indices.flat[position]} is outside dimension {dim} of a tensor of shape "
            f"{table}."
        )


@lru_cache(maxsize=4096)
def _bounds(origin: int, sizes: Shape, offsets: Shape, held: Shape) -> Array:
    return np.array([[origin] * len(sizes), sizes, offsets, held], np.int64)


POINTS, SLICES = Address("points"), Address("slices")
