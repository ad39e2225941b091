"""A Mesh gives names to axes of ranks, and makes layouts from those names."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from simparallel.layout.layout import SPLITS, Axes, Axis, Groups, Layout, Ranges, coordinates, ways

PENDING = ("sum", "mean", "max", "min", "prod")
MAX_RANKS = 1 << 16


@dataclass(frozen=True)
class Strided:
    """An entry of a layout: cut the dimension into `parts`, and split each part over `axis`.

    A rank holds its piece of every part, one after another, as of a fused QKV weight.
    """

    axis: str
    parts: int

    def __post_init__(self) -> None:
        _count(self.parts, "Strided's parts", 1)


class Mesh:
    """Named axes of ranks, as in `Mesh(dp=2, tp=4)` or `Mesh({"dp": 2, "tp": 4})`.

    Ranks fill it in row-major order, unless `ranks` lists others or another order, flat or in
    the mesh's shape.
    """

    __slots__ = ("axes", "ranks", "shape")

    def __init__(
        self, shape: Mapping[str, int] | None = None, /, *, ranks: Any = None, **sizes: int
    ) -> None:
        if shape is not None and (sizes or not isinstance(shape, Mapping)):
            raise TypeError("A Mesh takes its axes as keywords, Mesh(dp=2, tp=4), or as one dict.")
        self.shape: dict[str, int] = {}
        for name, size in (shape or sizes).items():
            if not isinstance(name, str):
                raise TypeError(f"An axis is named by a string, not {name!r}.")
            self.shape[name] = _count(size, f"The size of axis {name!r}", 1)
        if not self.shape:
            raise ValueError("A Mesh needs at least one axis, as in Mesh(dp=2).")
        stride = count = math.prod(self.shape.values())
        if count > MAX_RANKS:
            raise ValueError(f"A Mesh has at most {MAX_RANKS} ranks, not {count}.")
        self.axes: dict[str, Axis] = {}
        for name, size in self.shape.items():
            stride //= size
            self.axes[name] = Axis(size, stride)
        self.ranks = range(count) if ranks is None else _ranks(ranks, tuple(self.shape.values()))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.ranks)

    def layout(
        self,
        *dims: Any,
        partial: str | Sequence[str] = (),
        reduction: str = "sum",
        split: str = "even",
        sizes: Mapping[int, Sequence[int]] | None = None,
    ) -> Layout:
        """A layout with one entry per dimension: None, an axis, a `Strided`, or a tuple of those.

        Ranks along the `partial` axes hold terms of a pending `reduction`. `split` says who holds
        what when a size does not divide; `sizes={dim: (3, 1)}` lists the blocks' sizes outright.
        """
        if split not in SPLITS:
            raise ValueError(f"split must be one of {SPLITS}, not {split!r}.")
        if reduction not in PENDING:
            raise ValueError(f"reduction must be one of {PENDING}, not {reduction!r}.")
        entries = [
            [x if isinstance(x, Strided) else Strided(x, 1) for x in _listed(dim)] for dim in dims
        ]
        self._resolve([*(x.axis for entry in entries for x in entry), *_listed(partial)])
        if reduction != "sum" and not _listed(partial):
            raise ValueError(
                f"reduction={reduction!r} needs the axes that it is over, as partial=."
            )
        # An axis of one rank cuts nothing. Without them, equal placements are equal layouts.
        entries = [[x for x in entry if self.shape[x.axis] > 1] for entry in entries]
        axes = tuple(tuple(self.axes[x.axis] for x in entry) for entry in entries)
        parts = tuple(
            tuple(x.parts for x in entry) if any(x.parts > 1 for x in entry) else None
            for entry in entries
        )
        ranges = _ranges(sizes or {}, axes)
        for dim, (strided, explicit) in enumerate(zip(parts, ranges)):
            if strided and explicit:
                raise ValueError(f"Dimension {dim} is strided, so it takes no sizes.")
        pending = tuple(sorted(self._resolve(partial), key=lambda axis: -axis.stride))
        return Layout(
            self.ranks,
            axes,
            pending,
            reduction if pending else "sum",
            split,
            ranges if any(ranges) else None,
            parts if any(parts) else None,
            self,
        )

    def groups(self, axes: str | Sequence[str]) -> Groups:
        """The sets of ranks that differ only along `axes`, each in the order of those axes."""
        return Layout(self.ranks, ()).groups(self._resolve(axes))

    def index(self, rank: int, axes: str | Sequence[str]) -> int:
        """A rank's coordinate along an axis, or along several taken major to minor."""
        if rank not in self.ranks:
            raise ValueError(f"Rank {rank} is not in {self}.")
        return coordinates(self.size, self._resolve(axes))[self.ranks.index(rank)]

    def _resolve(self, names: Any) -> Axes:
        """The named axes that have more than one rank."""
        listed = _listed(names)
        for position, name in enumerate(listed):
            if not isinstance(name, str):
                raise TypeError(f"An axis of {self} is named by a string, not {name!r}.")
            if name not in self.axes:
                raise ValueError(f"{self} has no axis {name!r}.")
            if name in listed[:position]:
                raise ValueError(f"The axis {name!r} is used twice.")
        return tuple(self.axes[name] for name in listed if self.shape[name] > 1)

    def names_of(self, axes: Axes) -> tuple[str, ...]:
        """The names of some of a layout's axes."""
        names = {axis: name for name, axis in self.axes.items()}
        return tuple(names[axis] for axis in axes)

    def _entries(self, layout: Layout) -> list[tuple[str | Strided, ...]]:
        """The arguments from which `layout` was made, as one tuple per dimension."""
        entries = []
        for dim, axes in enumerate(layout.dims):
            parts = (layout.parts and layout.parts[dim]) or (1,) * len(axes)
            pairs = zip(self.names_of(axes), parts)
            entries.append(tuple(Strided(name, n) if n > 1 else name for name, n in pairs))
        return entries

    def describe(self, layout: Layout) -> str:
        """One of this mesh's layouts, as the arguments that make it."""

        def show(entry: tuple[Any, ...]) -> str:
            return repr(entry[0] if len(entry) == 1 else entry or None)

        words = list(map(show, self._entries(layout)))
        if layout.partial:
            words.append(f"partial={show(self.names_of(layout.partial))}")
        if layout.reduction != "sum":
            words.append(f"reduction={layout.reduction!r}")
        if layout.split != "even":
            words.append(f"split={layout.split!r}")
        if layout.ranges:
            sizes = {
                dim: tuple(stop - start for start, stop in ranges)
                for dim, ranges in enumerate(layout.ranges)
                if ranges
            }
            words.append(f"sizes={sizes}")
        return f"({', '.join(words)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.axes, self.ranks) == (other.axes, other.ranks)

    def __hash__(self) -> int:
        return hash((frozenset(self.axes.items()), self.ranks))

    def __repr__(self) -> str:
        plain = all(name.isidentifier() and name != "ranks" for name in self.shape)
        words = [f"{name}={size}" for name, size in self.shape.items()] if plain else [self.shape]
        order = "" if isinstance(self.ranks, range) else f", ranks={list(self.ranks)}"
        return f"Mesh({', '.join(map(str, words))}{order})"


def mesh_of(layout: Layout) -> Mesh:
    """A layout's own mesh. The planner's layouts have none, and get the smallest that fits."""
    if isinstance(layout.mesh, Mesh):
        return layout.mesh
    axes = [*layout.partial, *itertools.chain(*layout.dims)]
    marks = {1, len(layout.ranks), *[a.stride for a in axes], *[a.stride * a.size for a in axes]}
    sizes = [high // low for low, high in itertools.pairwise(sorted(marks))] or [1]
    return Mesh({f"axis{i}": size for i, size in enumerate(sizes[::-1])}, ranks=layout.ranks)


def _listed(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def _count(value: Any, what: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {value!r}.")
    if value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}.")
    return operator.index(value)


def _ranks(given: Any, shape: tuple[int, ...]) -> range | tuple[int, ...]:
    count, table = math.prod(shape), np.array(given, object)
    if table.shape not in (shape, (count,)):
        raise ValueError(f"ranks must list {count} ranks, flat or in shape {shape}, not {given!r}.")
    ranks = tuple(_count(rank, "A rank", 0) for rank in table.flat)
    if max(ranks) >= MAX_RANKS:
        raise ValueError(f"A rank must be below {MAX_RANKS}, not {max(ranks)}.")
    for first, second in itertools.pairwise(sorted(ranks)):
        if first == second:
            raise ValueError(f"Rank {first} is listed twice.")
    return range(count) if ranks == tuple(range(count)) else ranks


def _ranges(sizes: Mapping[int, Sequence[int]], dims: Sequence[Axes]) -> tuple[Ranges | None, ...]:
    if not isinstance(sizes, Mapping):
        raise TypeError(f"sizes must be a dict by dimension, such as {{0: (3, 1)}}, not {sizes!r}.")
    ranges: list[Ranges | None] = [None] * len(dims)
    for dim, listed in sizes.items():
        if dim not in range(-len(dims), len(dims)):
            raise ValueError(f"sizes names dimension {dim!r}, but the layout has {len(dims)}.")
        if np.array(listed, object).shape != (ways(dims[dim]),):
            raise ValueError(
                f"Dimension {dim} is split {ways(dims[dim])} ways, so it needs as many sizes, "
                f"not {listed!r}."
            )
        stops = itertools.accumulate(_count(size, "A block's size", 0) for size in listed)
        ranges[dim] = tuple(itertools.pairwise([0, *stops]))
    return tuple(ranges)
