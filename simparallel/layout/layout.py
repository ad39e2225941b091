"""A Layout tells which box of a tensor each rank holds."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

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
Shape = tuple[int, ...]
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


@dataclass(frozen=True, slots=True)
class Layout:
    """How a tensor lies on ranks.

    `dims` gives each dimension's axes, major to minor; ranks that differ only on other axes
    hold copies. Along the `partial` axes ranks hold terms of a pending `reduction`. `split` is
    the convention for sizes that do not divide. `ranges`, where given for a dimension, lists
    each block's (start, stop) outright; halos make such ranges overlap.
    """

    ranks: range | tuple[int, ...]
    dims: tuple[Axes, ...]
    partial: Axes = ()
    reduction: str = "sum"
    split: str = "even"
    ranges: tuple[Ranges | None, ...] | None = None

    @property
    def splits(self) -> tuple[int, ...]:
        """How many ways each dimension is split."""
        return tuple([ways(axes) for axes in self.dims])

    @property
    def copies(self) -> int:
        """How many ranks hold each shard."""
        return len(self.ranks) // (math.prod(self.splits) * ways(self.partial))

    @property
    def blocks(self) -> tuple[int, ...]:
        """For each position in `ranks`, the index of its box in `boxes`."""
        return coordinates(len(self.ranks), sum(self.dims, ()))

    def spans(self, dim: int, size: int) -> Spans:
        """The interval of each block along one dimension."""
        if self.ranges and (explicit := self.ranges[dim]) is not None:
            return tuple([slice(start, stop) for start, stop in explicit])
        return cut(size, self.dims[dim], self.split)

    def boxes(self, shape: Shape) -> list[Box]:
        """The distinct boxes, in row-major order of blocks."""
        if self.ranges:
            return list(itertools.product(*map(self.spans, range(len(shape)), shape)))
        split = self.split
        return list(itertools.product(*[cut(n, axes, split) for n, axes in zip(shape, self.dims)]))

    def box(self, shape: Shape, rank: int) -> Box:
        """The slices of a tensor of this shape that `rank` holds."""
        if rank not in self.ranks:
            raise ValueError(f"Rank {rank} is not one of this layout's ranks, {self.ranks}.")
        position = self.ranks.index(rank)
        return tuple(
            self.spans(dim, size)[coordinates(len(self.ranks), axes)[position]]
            for dim, (size, axes) in enumerate(zip(shape, self.dims))
        )

    def groups(self, axes: Axes) -> Groups:
        """The sets of ranks that differ only along `axes`, each in the order of those axes."""
        return _groups(self.ranks, axes)

    def with_dims(self, dims: tuple[Axes, ...], partial: Axes = ()) -> Layout:
        """A layout on the same ranks and with the same convention."""
        return Layout(self.ranks, dims, partial, self.reduction if partial else "sum", self.split)

    def __str__(self) -> str:
        def show(axes: Axes) -> str:
            return "x".join(f"{axis.size}@{axis.stride}" for axis in axes) or "-"

        pending = f", pending {self.reduction} over {show(self.partial)}" if self.partial else ""
        return f"({', '.join(map(show, self.dims))}) on {len(self.ranks)} ranks{pending}"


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
        sizes = [size // count + (block < size % count) for block in range(count)]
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
    return tuple(map(slice, bounds, bounds[1:]))


def _chunks(size: int, count: int) -> list[int]:
    chunk = -(-size // count)
    return [max(0, min(chunk, size - block * chunk)) for block in range(count)]
