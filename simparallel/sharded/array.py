"""A tensor as the ranks hold it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.bus import Shards
from simparallel.bus.collectives import REDUCTIONS
from simparallel.dtypes import DType
from simparallel.host.buffers import frozen
from simparallel.host.types import Array, Shape
from simparallel.layout import Layout, ways
from simparallel.layout.layout import coordinates
from simparallel.sharded.conversion import as_array
from simparallel.sharded.terms import revealing_terms


class ShardedArray:
    """A tensor of global `shape` and `dtype`, held as one read-only array per rank of `layout`."""

    __slots__ = ("_shards", "dtype", "layout", "shape")

    def __init__(self, shape: Shape, dtype: DType, layout: Layout, shards: Shards) -> None:
        self.shape, self.dtype, self.layout, self._shards = shape, dtype, layout, shards

    def shard(self, rank: int) -> Array:
        """What one rank holds."""
        if rank not in self.layout.ranks:
            raise IndexError(f"Rank {rank} holds nothing of this array; {self.layout.ranks} do.")
        shard: Array = self._shards[rank]
        return shard

    @property
    def shards(self) -> list[Array]:
        """What each rank holds, from the lowest rank to the highest."""
        return [self._shards[rank] for rank in sorted(self.layout.ranks)]

    def full(self) -> Array:
        """The whole tensor, as a new array, with any pending reduction carried out."""
        layout = self.layout
        whole, selectors = np.empty(self.shape, self.dtype), layout.selectors(self.shape)
        blocks = dict(zip(layout.ranks, layout.blocks))
        holders = {blocks[group[0]]: group for group in reversed(layout.groups(layout.partial))}
        for block, group in holders.items():
            whole[selectors[block]] = combine([self._shards[r] for r in group], layout.reduction)
        return whole

    def redistribute(self, layout: Layout) -> ShardedArray:
        """What each rank should hold once this tensor has been moved to another layout."""
        return shard(self.full(), layout)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A ShardedArray cannot become one array without a copy.")
        return self.full() if dtype is None else self.full().astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"ShardedArray({self.dtype}{list(self.shape)}, {self.layout})"


def shard(array: Any, layout: Layout, *, seed: int = 0) -> ShardedArray:
    """What each rank holds of `array`: NumPy's, another library's, nested lists or a ShardedArray.

    Where the layout has a pending reduction the ranks get random terms, drawn from `seed`, that
    reduce to `array`. They are of both signs and not in proportion to it, which would hide faults.
    """
    require_layout(layout)
    whole = as_array(array, "The array")
    layout.require_fit(whole.shape)
    terms = [whole]
    if layout.partial:
        rng = np.random.default_rng(seed)
        terms = revealing_terms(whole, ways(layout.partial), layout.reduction, rng)
    selectors, copies = layout.selectors(whole.shape), dict[tuple[int, int], Array]()
    shards: list[Array | None] = [None] * (max(layout.ranks) + 1)
    places = zip(layout.blocks, coordinates(len(layout.ranks), layout.partial))
    for rank, (block, term) in zip(layout.ranks, places):
        if (block, term) not in copies:
            copies[block, term] = frozen(np.array(terms[term][selectors[block]], order="C"))
        shards[rank] = copies[block, term]
    return ShardedArray(whole.shape, whole.dtype, layout, shards)


def require_layout(layout: Any, what: str = "layout") -> None:
    if not isinstance(layout, Layout):
        raise TypeError(
            f'{what} must be a Layout, such as mesh.layout("dp", None), not {layout!r}.'
        )


def combine(terms: Sequence[Array], reduction: str) -> Array:
    """Carry out a pending reduction."""
    if len(terms) == 1:
        return terms[0]
    with np.errstate(all="ignore"):
        if reduction == "mean":
            return np.asarray(sum(term.astype(float) for term in terms)) / len(terms)
        return np.asarray(functools.reduce(REDUCTIONS[reduction], terms))
