"""Merging updates into a table, by index.

Every rank sees all the indices, and applies those that fall in its shard, in their order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import BOOL, INT64, DType, is_float, promote
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.addressing import POINTS, SLICES, Address
from simparallel.operators.arithmetic import Indicator
from simparallel.operators.base import (
    POSITIVE,
    Domain,
    Draw,
    Operator,
    Sample,
    Site,
    floats,
    int_tuple,
    integers,
)
from simparallel.operators.gather import MERGES, Collect, Merge, Take, some_indices
from simparallel.operators.order import Indices, Range
from simparallel.operators.shape import Cast, Fill, Reshape, filled

_MERGES = {
    "Add": MERGES["sum"],
    "Sub": Merge(np.subtract, lambda a, b: a - b),
    "Mul": MERGES["prod"],
    "Div": Merge(np.divide, lambda a, b: a / b),
    "Max": MERGES["max"],
    "Min": MERGES["min"],
    "Update": Merge(None, lambda a, b: b),
}
_VERBS = {
    "Add": "Adds",
    "Sub": "Subtracts",
    "Mul": "Multiplies by",
    "Div": "Divides by",
    "Update": "Writes",
}


class _Merging(Operator):
    """The family of operators from (table, indices, updates) to a new table."""

    address: ClassVar[Address]
    merge: ClassVar[str]
    positional = additive = True
    ndims = range(1, 4)

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) == 3:
            table, indices, updates = inputs
            if is_float(table.dtype) or promote(table.dtype, updates.dtype) == table.dtype:
                inputs = table, indices, Cast(table.dtype)(updates)
        return super().__call__(*inputs)

    def rule(self, table: Value, indices: Value, updates: Value) -> Rule:
        dims = self.address.letters(table.ndim, indices.shape)
        text = f"{dims.table},{dims.indices},{dims.picked}->{dims.table}"
        # The listed dimensions are summed for the count of terms, but never split.
        return Rule(text, sum="" if self.exact else dims.listed, whole=dims.indices)

    def dtypes(self, table: Value, indices: Value, updates: Value) -> DType:
        integers(indices, "indices")
        if updates.dtype != table.dtype:
            raise TypeError("its updates do not fit the dtype of its table; Cast them")
        if self.merge == "Div":
            floats(table)
        if table.dtype == BOOL and self.merge != "Update":
            raise TypeError("it needs numbers; Cast the booleans")
        return table.dtype

    def reference(self, table: Array, indices: Array, updates: Array) -> Array:
        out, key = table.copy(), self.address.key(table.shape, indices)
        if ufunc := _MERGES[self.merge].ufunc:
            ufunc.at(out, key, updates)
            return out
        # NumPy does not promise that the last of equal indices wins.
        places = np.ravel_multi_index(key, table.shape[: len(key)]).ravel()
        last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
        rest = table.shape[len(key) :]
        out.reshape(-1, *rest)[places[last]] = updates.reshape(-1, *rest)[last]
        return out

    def kernel(self, table: Array, indices: Array, updates: Array, out: Array, at: Site) -> None:
        kernels.strided.tile(table, out)
        located = self.address.locate(out, indices, updates, at.shape(0), at.offset(0))
        kernels.indexed.scatter(_MERGES[self.merge].scalar, *located)

    def gradient(self, table: Value, indices: Value, updates: Value, *rest: Value) -> Any:
        (out, dout), take = rest, Take(self.address)
        if self.merge in ("Add", "Sub"):
            taken = take(dout, indices)
            return dout, None, taken if self.merge == "Add" else -taken
        if self.merge == "Update":
            kept = _PURE[self.address, "Update"]()(dout, indices, filled(updates, 0))
            return kept, None, take(dout, indices) * self._survivors(table, indices, updates)
        if self.merge in ("Mul", "Div"):
            scaled = _PURE[self.address, self.merge]()
            if self.merge == "Div":
                return scaled(dout, indices, updates), None, -take(dout * out, indices) / updates
            # The product of the others is 0 unless this update is the only zero, or there is none.
            zero = Indicator()(updates, 0)
            alone = Indicator()(
                take(Collect(self.address, table.shape)(zero, indices), indices), zero
            )
            others = take(dout * scaled(table, indices, updates + zero), indices) / (updates + zero)
            return scaled(dout, indices, updates), None, alone * others
        old, new = Indicator()(table, out), Indicator()(updates, take(out, indices))
        share = dout / (old + Collect(self.address, table.shape)(new, indices))
        return old * share, None, new * take(share, indices)

    def _survivors(self, table: Value, indices: Value, updates: Value) -> Value:
        """1 for each update that no later one overwrites, and 0 for the others."""
        addressed = table.shape[self.address.span(table.ndim, indices.shape)]
        rest = table.ndim - len(addressed)
        listed = updates.shape[: updates.ndim - rest]
        turns = Reshape(listed)(Range(limit=math.prod(listed), type=INT64)())
        last = _PURE[self.address, "Update"]()(Fill(INT64, addressed)(), indices, turns)
        survives = Indicator()(Take(self.address)(last, indices), turns)
        return Reshape((*listed, *[1] * rest))(survives)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        table, indices, updates = inputs
        sign = -1 if self.merge == "Sub" else 1
        return self.reference(np.abs(table), indices, sign * np.abs(updates))

    def domains(self, table: Value, indices: Value, updates: Value) -> Sequence[Domain | None]:
        divisors = POSITIVE if self.merge == "Div" else None
        return None, self.address.domain(table.shape, indices.shape), divisors

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        if not cls.public:
            return None
        if cls.address == SLICES:
            indices = some_indices(draw, least=0)
            return cls(), [shape, indices, indices.shape + shape[1:]]
        indices = some_indices(draw, depth := draw.integer(1, len(shape)))
        return cls(), [shape, indices, indices.shape[:-1] + shape[depth:]]


class _Writing(_Merging):
    """Those that write the new table to their Parameter. No lock is needed here."""

    use_locking: bool = False

    writes: ClassVar[dict[int, int]] = {0: 0}


def _define(prefix: str, family: type[Operator], address: Address, merge: str) -> Any:
    verb = _VERBS.get(merge)
    action = f"{verb} the updates" if verb else f"Keeps the {merge.lower()}imum with the updates"
    where = "coordinates of" if address == POINTS else "rows of"
    members: dict[str, Any] = {
        "address": address,
        "merge": merge,
        "exact": merge in ("Max", "Min", "Update"),
        "additive": merge not in ("Mul", "Div"),
        "public": not prefix.startswith("Merge"),
        "__doc__": f"{action} at the given {where} a {'Parameter' if family.writes else 'tensor'}.",
        "__module__": __name__,
    }
    if family.writes and merge == "Update":
        members |= {"__annotations__": {"use_locking": bool}, "use_locking": True}
    kind = globals()[prefix + merge] = type(prefix + merge, (family,), members)  # for pickle
    return kind


_PURE = {}
for _merge in _MERGES:
    _define("Scatter", _Writing, SLICES, _merge)
    _PURE[POINTS, _merge] = _define("TensorScatter", _Merging, POINTS, _merge)
for _merge in ("Add", "Sub", "Update"):
    _define("ScatterNd", _Writing, POINTS, _merge)
for _merge in _VERBS:
    _PURE[SLICES, _merge] = _define("MergeRows", _Merging, SLICES, _merge)


class _Inplace(Operator):
    """Merges v into the rows `indices` of x. Despite the name, the result is a new tensor."""

    indices: Any

    merge: ClassVar[str]
    additive = True
    ndims = range(1, 4)

    def __post_init__(self) -> None:
        self.normalise(indices=int_tuple(self.indices, f"{type(self).__name__}'s indices"))

    def _merging(self) -> Any:
        return _PURE[SLICES, self.merge]()

    def rule(self, x: Value, v: Value) -> Rule:
        if not x.ndim or not all(0 <= index < x.shape[0] for index in self.indices):
            raise ValueError(f"its indices {self.indices} must be rows of x")
        rest = letters(x.ndim - 1)
        sizes = {"y": len(self.indices)}
        return Rule(f"z{rest},y{rest}->z{rest}", sum="y", whole="y", sizes=sizes)

    def dtypes(self, x: Value, v: Value) -> DType:
        return self._merging().dtypes(x, Spec((), INT64), v)

    def reference(self, x: Array, v: Array) -> Array:
        return self._merging().reference(x, np.array(self.indices), v)

    def expand(self, x: Value, v: Value) -> Value:
        return self._merging()(x, Indices(self.indices)(), v)

    def gradient(self, x: Value, v: Value, out: Value, dout: Value) -> Any:
        return self._merging().gradient(x, Indices(self.indices)(), v, out, dout)[::2]

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self._merging().magnitude([inputs[0], np.array(self.indices), inputs[1]], outputs)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        rows = [draw.integer(0, shape[0] - 1) for _ in range(draw.integer(1, 4))]
        return cls(rows), [shape, (len(rows), *shape[1:])]


class InplaceAdd(_Inplace):
    """x, with v added to its rows `indices`."""

    merge = "Add"


class InplaceSub(_Inplace):
    """x, with v subtracted from its rows `indices`."""

    merge = "Sub"


class InplaceUpdate(_Inplace):
    """x, with v in place of its rows `indices`."""

    merge = "Update"
    exact = True
