"""A Layout tells which box of a tensor each rank holds."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from simparallel.host.types import Shape
from simparallel.layout.drawing import figure

SPLITS = ("even", "nested", "ceil", "balanced")


class Axis(NamedTuple):
    """An axis of ranks: the rank at `position` has coordinate `position // stride % size`."""

    size: int
    stride: int

    def independent_of(self, other: Axis) -> bool:
        """Whether every pair of coordinates occurs, so that one layout can use both axes."""
        return (
            other.stride % (self.size * self.stride) == 0
            or self.stride % (other.size * other.stride) == 0
        )


Axes = tuple[Axis, ...]
Box = tuple[slice, ...]
Spans = tuple[slice, ...]
Ranges = tuple[tuple[int, int], ...]
Groups = tuple[tuple[int, ...], ...]


def ways(axes: Axes) -> int:
    """The number of blocks into which these axes cut a dimension."""
    count = 1
    for axis in axes:
        count *= axis.size
    return count


def extent(box: Box) -> Shape:
    """The shape of a box."""
    return tuple([span.stop - span.start for span in box])


def part(array: Any, box: Box) -> Any:
    """A view of a box of an array, even of a 0-d one."""
    return array[(*box, ...)]


class NamedAxes(Protocol):
    """What a layout knows of the Mesh that made it."""

    shape: dict[str, int]
    axes: dict[str, Axis]

    def describe(self, layout: Layout) -> str: ...


@dataclass(frozen=True)
class Layout:
    """How a tensor lies on ranks.

    `dims` gives each dimension's axes, major to minor; ranks that differ only on other axes
    hold copies. Along the `partial` axes ranks hold terms of a pending `reduction`. `split` is
    the convention for sizes that do not divide. `ranges`, where given for a dimension, lists
    each block's (start, stop) outright; halos make such ranges overlap.

    Two fields are set only by `Mesh.layout`. `parts`, where given for a dimension, makes its
    shards strided: it holds each axis's `Strided.parts`. `mesh` names the axes in messages.
    """

    ranks: range | tuple[int, ...]
    dims: tuple[Axes, ...]
    partial: Axes = ()
    reduction: str = "sum"
    split: str = "even"
    ranges: tuple[Ranges | None, ...] | None = None
    parts: tuple[tuple[int, ...] | None, ...] | None = None
    mesh: NamedAxes | None = field(default=None, compare=False, repr=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Of integers alone, so that it is still right after pickling."""
        return hash((len(self.ranks), *self.ranks[:1], self.dims, self.partial))

    @cached_property
    def splits(self) -> tuple[int, ...]:
        """How many ways each dimension is split."""
        return tuple(map(ways, self.dims))

    @property
    def copies(self) -> int:
        """How many ranks hold each shard."""
        return len(self.ranks) // (math.prod(self.splits) * ways(self.partial))

    @cached_property
    def blocks(self) -> tuple[int, ...]:
        """For each position in `ranks`, the index of its box in `boxes`."""
        return coordinates(len(self.ranks), sum(self.dims, ()))

    def spans(self, dim: int, size: int) -> Spans:
        """The interval of each block along one dimension."""
        if self.parts and self.parts[dim]:
            raise ValueError(f"Dimension {dim} of {self} is strided, so a shard is not one box.")
        if self.ranges and (explicit := self.ranges[dim]) is not None:
            return tuple([slice(start, stop) for start, stop in explicit])
        return cut(size, self.dims[dim], self.split)

    def boxes(self, shape: Shape) -> tuple[Box, ...]:
        """The distinct boxes, in row-major order of blocks."""
        if self.ranges or self.parts:
            return tuple(itertools.product(*map(self.spans, range(len(shape)), shape)))
        return _boxes(shape, self.dims, self.split)

    def box(self, shape: Shape, rank: int) -> Box:
        """The slices of a tensor of this shape that `rank` holds."""
        if rank not in self.ranks:
            raise ValueError(f"Rank {rank} is not one of this layout's ranks, {self.ranks}.")
        position = self.ranks.index(rank)
        return tuple(
            self.spans(dim, size)[coordinates(len(self.ranks), axes)[position]]
            for dim, (size, axes) in enumerate(zip(shape, self.dims))
        )

    def indices(self, dim: int, size: int) -> list[Any]:
        """For each block along one dimension, the array of the indices that it holds."""
        if not (self.parts and (parts := self.parts[dim])):
            return [np.arange(span.start, span.stop) for span in self.spans(dim, size)]
        blocks = [np.arange(size)]
        for axis, count in zip(self.dims[dim], parts):
            blocks = [new for old in blocks for new in _deal(old, axis.size, count, self.split)]
        return blocks

    def selectors(self, shape: Shape) -> list[tuple[Any, ...]]:
        """For each block, the NumPy index that picks its shard. It serves strided shards too."""
        if not self.parts:
            return [(*box, ...) for box in self.boxes(shape)]
        per_dim = map(self.indices, range(len(shape)), shape)
        return list(itertools.starmap(np.ix_, itertools.product(*per_dim)))

    def shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each block's shard."""
        per_dim = [map(len, self.indices(dim, size)) for dim, size in enumerate(shape)]
        return list(itertools.product(*per_dim))

    def require_fit(self, shape: Shape, what: str = "the array") -> None:
        """Raise ValueError unless a tensor of this shape can lie in this layout."""
        problem = f"The layout {self} does not fit {what}, of shape {shape}"
        if len(shape) != len(self.dims):
            raise ValueError(f"{problem}: it needs one entry per dimension.")
        for dim, size in enumerate(shape):
            try:
                blocks = self.indices(dim, size)
            except ValueError as error:
                raise ValueError(f"{problem}: in dimension {dim}, {error}") from None
            explicit = self.ranges and self.ranges[dim]
            if explicit and (end := max(stop for _, stop in explicit)) != size:
                sizes = tuple(map(len, blocks))
                raise ValueError(f"{problem}: dimension {dim}'s sizes {sizes} add up to {end}.")

    def groups(self, axes: Axes) -> Groups:
        """The sets of ranks that differ only along `axes`, each in the order of those axes."""
        return _groups(self.ranks, axes)

    def with_dims(self, dims: tuple[Axes, ...], partial: Axes = ()) -> Layout:
        """A layout on the same ranks and with the same convention."""
        return interned(self.ranks, dims, partial, self.reduction if partial else "sum", self.split)

    def _repr_html_(self) -> str:
        return figure(self)

    def __str__(self) -> str:
        if self.mesh is not None:
            return self.mesh.describe(self)

        def show(axes: Axes) -> str:
            return "x".join(f"{axis.size}@{axis.stride}" for axis in axes) or "-"

        pending = f", pending {self.reduction} over {show(self.partial)}" if self.partial else ""
        return f"({', '.join(map(show, self.dims))}) on {len(self.ranks)} ranks{pending}"


# Layout, giving one object for equal arguments: it compares by identity, and keeps what it derives.
interned = lru_cache(maxsize=4096)(Layout)


@lru_cache(maxsize=512)
def _boxes(shape: Shape, dims: tuple[Axes, ...], split: str) -> tuple[Box, ...]:
    return tuple(itertools.product(*[cut(size, axes, split) for size, axes in zip(shape, dims)]))


@lru_cache(maxsize=1024)
def coordinates(count: int, axes: Axes) -> tuple[int, ...]:
    """Each position's coordinate along `axes` taken together, major to minor."""
    result = [0] * count
    for size, stride in axes:
        result = [major * size + p // stride % size for p, major in enumerate(result)]
    return tuple(result)


def offsets(axes: Axes) -> list[int]:
    """For each coordinate along `axes`, its distance in positions from coordinate 0."""
    result = [0]
    for size, stride in axes:
        result = [major + step * stride for major in result for step in range(size)]
    return result


@lru_cache(maxsize=1024)
def _groups(ranks: range | tuple[int, ...], axes: Axes) -> Groups:
    steps = offsets(axes)
    leaders = [p for p, at in enumerate(coordinates(len(ranks), axes)) if at == 0]
    return tuple([tuple([ranks[leader + step] for step in steps]) for leader in leaders])


@lru_cache(maxsize=4096)
def cut(size: int, axes: Axes, split: str) -> Spans:
    """Cut `range(size)` into one interval per coordinate of `axes`."""
    count = ways(axes)
    if size % count == 0 or split == "ceil":
        sizes = _chunks(size, count)
    elif split == "balanced":
        least, longer = divmod(size, count)
        sizes = [least + 1] * longer + [least] * (count - longer)
    elif split == "nested":
        sizes = [size]
        for axis in axes:
            sizes = [part for whole in sizes for part in _chunks(whole, axis.size)]
    else:
        raise ValueError(
            f"{count} does not divide {size}. For uneven shards choose split='nested', 'ceil' "
            "or 'balanced'."
        )
    bounds = [0, *itertools.accumulate(sizes)]
    return tuple([slice(start, stop) for start, stop in itertools.pairwise(bounds)])


def _deal(held: Any, hands: int, parts: int, split: str) -> list[Any]:
    """Cut indices into `parts`, and each part into `hands`; a hand gets its piece of each part."""
    stretches = [held[span] for span in cut(len(held), (Axis(parts, 1),), split)]
    pieces = [[x[span] for span in cut(len(x), (Axis(hands, 1),), split)] for x in stretches]
    return [np.concatenate(hand) for hand in zip(*pieces)]


def _chunks(size: int, count: int) -> list[int]:
    chunk = -(-size // count)
    return [max(0, min(chunk, size - block * chunk)) for block in range(count)]
