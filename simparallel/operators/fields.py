"""The manual split of an embedding table: each field of the indices has its own block of rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from simparallel import kernels
from simparallel.dtypes import INT32, DType
from simparallel.graph import Blocks, Rule, Spec, Value, letters
from simparallel.graph.rule import Parts
from simparallel.host.types import Array, Shape
from simparallel.operators.addressing import SLICES
from simparallel.operators.base import Domain, Draw, Operator, Sample, Site, integers
from simparallel.operators.reduce import plus


class Field(NamedTuple):
    """A block of `rows` rows, the first of which has the index `origin`."""

    rows: int
    origin: int


class _Fields(Operator):
    """The indices' last dimension is cut evenly into fields, and the table into their blocks.

    An index outside its own field's block is an error unless `lenient`, and then names nothing.
    Splitting the fields needs no communication, and leaves the table in uneven shards.
    """

    fields: tuple[Field, ...]
    lenient: bool = False

    public = False
    positional = True
    ndims = range(2, 3)

    def __post_init__(self) -> None:
        self.normalise(fields=tuple([Field(*field) for field in self.fields]))

    @property
    def edges(self) -> Shape:
        return (0, *itertools.accumulate([field.rows for field in self.fields]))

    def _rule(self, text: str, indices: Value, trailing: int, sum: str = "") -> Rule:
        """In `text`, a is all the indices' leading dimensions, and c the table's trailing ones."""
        if not indices.ndim or indices.shape[-1] % len(self.fields) or trailing < 0:
            raise ValueError(
                f"its indices need a last dimension of {len(self.fields)} equal fields"
            )
        names = str.maketrans({"a": letters(indices.ndim - 1, 1), "c": letters(trailing, 2)})
        tied: dict[str, Any] = {"z": Parts("f", self.edges), "y": Blocks("f")}
        sizes = {"f": len(self.fields), "z": self.edges[-1]}
        text, sum, order = (x.translate(names) for x in (text, sum, "fc"))
        return Rule(text, sum=sum, tied=tied, sizes=sizes, device_order=order)

    def dtypes(self, values: Value, indices: Value) -> DType:
        integers(indices, "indices")
        return values.dtype

    def _by_column(self, width: int) -> Iterator[Array]:
        """For each column of the indices: its field's size, origin and first row."""
        for numbers in (*zip(*self.fields), self.edges[:-1]):
            yield np.repeat(numbers, width // len(self.fields))

    def _refuse(self, index: int, column: int, width: int) -> IndexError:
        rows, origin = self.fields[column * len(self.fields) // width]
        return IndexError(
            f"The index {index} in column {column} is outside that field's part of the manual "
            f"split, which holds the indices {origin} to {origin + rows - 1}."
        )

    def _named(self, indices: Array) -> tuple[Array, Array]:
        """For references: which indices name a row, and those rows."""
        rows, origin, first = self._by_column(indices.shape[-1])
        inside = (origin <= indices) & (indices < origin + rows)
        if not (self.lenient or inside.all()):
            place = tuple(np.argwhere(~inside)[0])
            raise self._refuse(indices[place], place[-1], indices.shape[-1])
        return inside, (indices.astype(np.int64) - origin + first)[inside]

    def _located(self, table: Array, indices: Array, picked: Array, at: Site, operand: int) -> Any:
        """For kernels: their three operands, of which `table` is a shard of this operand."""
        left, width = at.offset(1)[-1], at.shape(1)[-1]
        size, places = width // len(self.fields), np.empty(indices.shape, np.int64)
        for column in range(0, indices.shape[-1], size):
            field = (left + column) // size
            rows, origin = self.fields[field]
            own = indices[..., column : column + size].astype(np.int64) - origin
            outside = (own < 0) | (own >= rows)
            if not self.lenient and outside.any():
                place = tuple(np.argwhere(outside)[0])
                raise self._refuse(own[place] + origin, left + column + place[-1], width)
            places[..., column : column + size] = np.where(outside, -1, own + self.edges[field])
        address = SLICES._replace(lenient=True)
        return address.locate(table, places, picked, at.shape(operand), at.offset(operand))


class FieldLookup(_Fields):
    """Gather or EmbeddingLookup with a manual split. `given`: the table was made from a Tensor."""

    given: bool = False

    exact = True

    def rule(self, table: Value, indices: Value) -> Rule:
        return self._rule("zc,ay->ayc", indices, table.ndim - 1)

    def reference(self, table: Array, indices: Array) -> Array:
        inside, rows = self._named(indices)
        out = np.zeros(indices.shape + table.shape[1:], table.dtype)
        out[inside] = table[rows]
        return out

    def kernel(self, table: Array, indices: Array, out: Array, at: Site) -> None:
        kernels.indexed.take(*self._located(table, indices, out, at, 0))

    def gradient(self, table: Value, indices: Value, out: Value, dout: Value) -> tuple[Value, None]:
        return FieldCollect(self.fields, self.lenient)(dout, indices), None

    def domains(self, table: Value, indices: Value) -> Sequence[Domain | None]:
        if self.lenient:
            return None, Domain(0, max(map(sum, self.fields)))
        rows, origin, _ = self._by_column(indices.shape[-1])
        return None, Domain(origin, origin + rows)  # type: ignore[arg-type]

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        rows = [draw.choice([2, 4, 6]) for _ in range(draw.choice([2, 2, 1, 3, 4]))]
        fields = tuple(Field(size, draw.integer(0, 2)) for size in rows)
        leading = draw.choice([shape[:1], (), shape])
        indices = Spec((*leading, len(rows) * draw.integer(1, 2)), INT32)
        trailing = draw.choice([(8,), (16,), shape[1:], (), (2, shape[1])])
        return cls(fields, True), [(sum(rows), *trailing), indices]


class FieldCollect(_Fields):
    """The gradient of FieldLookup."""

    additive = True

    def rule(self, values: Value, indices: Value) -> Rule:
        # The columns count among the terms, but y is no factor, so it leaves nothing pending.
        return self._rule("ayc,ay->zc", indices, values.ndim - indices.ndim, sum="ay")

    def reference(self, values: Array, indices: Array) -> Array:
        inside, rows = self._named(indices)
        out = np.zeros((self.edges[-1], *values.shape[indices.ndim :]), values.dtype)
        np.add.at(out, rows, values[inside])
        return out

    def kernel(self, values: Array, indices: Array, out: Array, at: Site) -> None:
        out.fill(0)
        kernels.indexed.scatter(plus, *self._located(out, indices, values, at, 2))

    def gradient(self, values: Value, indices: Value, out: Value, dout: Value) -> Any:
        return FieldLookup(self.fields, self.lenient)(dout, indices), None

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self.reference(np.abs(inputs[0]), inputs[1])
