"""Taking parts of a table by index, and collecting parts into one. Each is the other's gradient.

If an addressed dimension is split, a rank takes zeros for the parts that it lacks and leaves a
pending sum. That is the vocabulary-parallel embedding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simparallel import kernels
from simparallel.dtypes import BOOL, INT32, INT64, DType
from simparallel.graph import Rule, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.addressing import POINTS, SLICES, Address
from simparallel.operators.arithmetic import Indicator
from simparallel.operators.base import Domain, Draw, Operator, Sample, Site, T, int_tuple, integers
from simparallel.operators.reduce import larger, plus
from simparallel.operators.shape import one_int


class Merge(NamedTuple):
    """How a new value combines with an old one: in NumPy, and as a function of numbers."""

    ufunc: Any
    scalar: Callable[[Any, Any], Any]


# The attributes with which the primitives apply a FieldLookup instead.
MANUAL_SPLITS = ("manual_split", "manual_split_with_offset")
MERGES = {
    "sum": Merge(np.add, plus),
    "prod": Merge(np.multiply, lambda a, b: a * b),
    "max": Merge(np.maximum, larger),
    "min": Merge(np.minimum, lambda a, b: a if a <= b or a != a else b),
}


def some_indices(draw: Draw, *last: int, least: int = 1) -> Spec:
    """Indices for a sample, whose shape ends with `last`."""
    shape = [draw.size() for _ in range(draw.choice([1, 2, least]))]
    return Spec((*shape, *last), draw.choice([INT32, INT64]))


class _Taking(Operator):
    """The family of operators from (table, indices) to the parts that the indices name."""

    exact = positional = True
    ndims = range(1, 4)

    @property
    def address(self) -> Address:
        return SLICES

    def rule(self, table: Value, indices: Value) -> Rule:
        dims = self.address.letters(table.ndim, indices.shape)
        text = f"{dims.table},{dims.indices}->{dims.picked}"
        if table.dtype == BOOL:  # which cannot be summed
            return Rule(text, whole=dims.whole + dims.addressed)
        return Rule(text, sum=dims.addressed, whole=dims.whole)

    def dtypes(self, table: Value, indices: Value) -> DType:
        integers(indices, "indices")
        return table.dtype

    def reference(self, table: Array, indices: Array) -> Array:
        key = self.address.key(table.shape, indices)
        if self.address.lenient:
            table = np.concatenate([table, np.zeros_like(table[:1])])
        return table[key]

    def kernel(self, table: Array, indices: Array, out: Array, at: Site) -> None:
        kernels.indexed.take(*self.address.locate(table, indices, out, at.shape(0), at.offset(0)))

    def gradient(self, table: Value, indices: Value, out: Value, dout: Value) -> tuple[Value, None]:
        return Collect(self.address, table.shape)(dout, indices), None

    def domains(self, table: Value, indices: Value) -> Sequence[Domain | None]:
        return None, self.address.domain(table.shape, indices.shape)


class Take(_Taking):
    """The parts of a table at any address."""

    where: Address

    public = False

    @property
    def address(self) -> Address:
        return self.where


class Gather(_Taking):
    """The slices across `axis` that the indices name. An index outside it is an error."""

    axis: int = 0

    arguments = ("axis",)
    attributes = MANUAL_SPLITS

    def __post_init__(self) -> None:
        self.normalise(axis=one_int(self.axis, f"{type(self).__name__}'s axis"))

    @property
    def address(self) -> Address:
        return Address("slices", self.axis)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        if draw.choice([True, False]):  # the tables that MindSpore can split
            shape = (shape[0], draw.choice([8, 16]))
        axis = draw.integer(-len(shape), len(shape) - 1)
        return cls(axis), [shape, some_indices(draw, least=0)]


class SparseGatherV2(Gather):
    """Gather. Its gradient is a dense tensor here, with the values of MindSpore's sparse one."""


class EmbeddingLookup(_Taking):
    """The rows `indices - offset` of a table, and zeros for those that it does not have."""

    offset: int = 0

    arguments = ("offset",)
    attributes = MANUAL_SPLITS
    ndims = range(1, 3)

    def __post_init__(self) -> None:
        self.normalise(offset=one_int(self.offset, "EmbeddingLookup's offset"))

    @property
    def address(self) -> Address:
        return Address("slices", 0, self.offset, lenient=True)

    def domains(self, table: Value, indices: Value) -> Sequence[Domain | None]:
        return None, Domain(0 if self.offset > 0 else self.offset, self.offset + table.shape[0])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        shape = (shape[0], draw.choice([8, 16, *shape[1:]]))
        return cls(draw.choice([0, 0, 1, 3])), [shape, some_indices(draw)]


class GatherD(_Taking):
    """Called with (x, dim, index). Each index replaces its own coordinate along `dim`."""

    dim: int = 0

    ndims = range(1, 5)

    def __post_init__(self) -> None:
        self.normalise(dim=one_int(self.dim, "GatherD's dim"))

    @property
    def address(self) -> Address:
        return Address("elements", self.dim)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        dim, sizes = draw.integer(-len(shape), len(shape) - 1), list(shape)
        sizes[dim] = draw.size()
        return cls(dim), [shape, Spec(tuple(sizes), draw.choice([INT32, INT64]))]


class GatherNd(_Taking):
    """The slices at the coordinates that the last dimension of the indices holds."""

    @property
    def address(self) -> Address:
        return POINTS

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, some_indices(draw, draw.integer(1, len(shape)), least=0)]


class _Collecting(Operator):
    """The family of operators that reduce values into a new table, at their indices.

    Splitting the indices leaves a pending reduction.
    """

    reduction: ClassVar[str] = "sum"
    indices_first: ClassVar[bool] = False
    positional = additive = True
    ndims = range(1, 4)

    def table(self, values: Shape, indices: Shape) -> tuple[Address, Shape]:
        """The meaning of the indices, and the shape of the result."""
        return SLICES, values

    def ordered(self, first: T, second: T) -> tuple[T, T]:
        """From the order of the inputs to (values, indices), or back."""
        return (second, first) if self.indices_first else (first, second)

    def start(self) -> Any:
        """The value of a place that no index names."""
        return int(self.reduction == "prod")

    def rule(self, first: Value, second: Value) -> Rule:
        values, indices = self.ordered(first, second)
        address, shape = self.table(values.shape, indices.shape)
        dims = address.letters(len(shape), indices.shape)
        text = f"{','.join(self.ordered(dims.picked, dims.indices))}->{dims.table}"
        reduced: dict[str, Any] = {self.reduction: dims.listed}
        return Rule(text, whole=dims.whole, sizes=dict(zip(dims.table, shape)), **reduced)

    def dtypes(self, first: Value, second: Value) -> DType:
        values, indices = self.ordered(first, second)
        integers(indices, "indices")
        if values.dtype == BOOL:
            raise TypeError("it needs numbers; Cast the booleans")
        return values.dtype

    def reference(self, first: Array, second: Array) -> Array:
        values, indices = self.ordered(first, second)
        address, shape = self.table(values.shape, indices.shape)
        spare = (shape[0] + address.lenient, *shape[1:])
        out = np.full(spare, self.start(), values.dtype)
        MERGES[self.reduction].ufunc.at(out, address.key(shape, indices), values)
        return out[: shape[0]]

    def kernel(self, first: Array, second: Array, out: Array, at: Site) -> None:
        values, indices = self.ordered(first, second)
        address, shape = self.table(*self.ordered(at.shape(0), at.shape(1)))
        out.fill(self.start())
        located = address.locate(out, indices, values, shape, at.offset(2))
        kernels.indexed.scatter(MERGES[self.reduction].scalar, *located)

    def gradient(self, first: Value, second: Value, out: Value, dout: Value) -> Any:
        values, indices = self.ordered(first, second)
        address, _ = self.table(values.shape, indices.shape)
        return self.ordered(Take(address)(dout, indices), None)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self.reference(*[np.abs(x) if x.dtype.kind == "f" else x for x in inputs])

    def domains(self, first: Value, second: Value) -> Sequence[Domain | None]:
        values, indices = self.ordered(first, second)
        address, shape = self.table(values.shape, indices.shape)
        return self.ordered(None, address.domain(shape, indices.shape))


class Collect(_Collecting):
    """Sums values into zeros of `shape`, at any address."""

    address: Address
    shape: Shape

    public = False

    def table(self, values: Shape, indices: Shape) -> tuple[Address, Shape]:
        return self.address, self.shape


class ScatterNd(_Collecting):
    """Called with (indices, updates, shape). Sums the updates into zeros, at their coordinates."""

    shape: Shape = ()

    arguments = ("shape",)
    indices_first = True

    def __post_init__(self) -> None:
        self.normalise(shape=int_tuple(self.shape, "ScatterNd's shape"))

    def table(self, values: Shape, indices: Shape) -> tuple[Address, Shape]:
        return POINTS, self.shape

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        indices = some_indices(draw, depth := draw.integer(1, len(shape)))
        return cls(shape), [indices, indices.shape[:-1] + shape[depth:]]


class _Segments(_Collecting):
    """Called with (x, segment_ids, num_segments). An id outside the segments is an error."""

    num_segments: int = 1

    arguments = ("num_segments",)

    def __post_init__(self) -> None:
        what = f"{type(self).__name__}'s num_segments"
        self.normalise(num_segments=one_int(self.num_segments, what))

    def table(self, values: Shape, indices: Shape) -> tuple[Address, Shape]:
        if self.reduction != "sum" and len(indices) != 1:
            raise ValueError("its segment_ids must have 1 dimension")
        return SLICES, (self.num_segments, *values[len(indices) :])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        ndim = draw.integer(1, len(shape)) if cls.reduction == "sum" else 1
        ids = Spec(shape[:ndim], draw.choice([INT32, INT64]))
        return cls(draw.size()), [shape, ids]


class UnsortedSegmentSum(_Segments):
    """The sum of the slices that have each id."""


class UnsortedSegmentProd(_Segments):
    """The product of the slices that have each id."""

    reduction = "prod"
    additive = False

    def gradient(self, x: Value, ids: Value, out: Value, dout: Value) -> Any:
        # The product of the others is 0 unless this value is the only zero, or there is none.
        take, zero = Take(SLICES), Indicator()(x, 0)
        alone = Indicator()(take(Collect(SLICES, out.shape)(zero, ids), ids), zero)
        nonzero = x + zero
        return alone * take(dout * self(nonzero, ids), ids) / nonzero, None


class _Extremes(_Segments):
    """`initial` takes part in every segment. The primitives make it the limit of x's dtype."""

    initial: float = 0

    exact = True

    def start(self) -> Any:
        return self.initial

    def gradient(self, x: Value, ids: Value, out: Value, dout: Value) -> Any:
        winners = Indicator()(x, Take(SLICES)(out, ids))
        ties = Collect(SLICES, out.shape)(winners, ids)
        return winners * Take(SLICES)(dout / (ties + Indicator()(ties, 0)), ids), None

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        inputs = super().sample(draw, shape)[1]
        return cls(draw.size(), -9 if cls.reduction == "max" else 9), inputs


class UnsortedSegmentMax(_Extremes):
    """The maximum of the slices that have each id. Ties share the gradient."""

    reduction = "max"


class UnsortedSegmentMin(_Extremes):
    """The minimum of the slices that have each id. Ties share the gradient."""

    reduction = "min"
