"""Puts shards together: a layout with replicas holds several copies of the whole tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from simparallel.dtypes import DType, limits, wide
from simparallel.host.types import Array, Shape
from simparallel.layout import Layout
from simparallel.sharded.array import combine

# Each rank's shard.
Held = Mapping[int, Array]


class Copy(NamedTuple):
    """One replica of the whole tensor.

    `holders` are the ranks behind each block: one, or those whose terms were reduced. `slack` is
    what storing those terms may have cost each element.
    """

    whole: Array
    holders: tuple[tuple[int, ...], ...]
    slack: Any

    def holders_of(self, marked: Array, layout: Layout) -> list[int]:
        """The ranks behind the marked elements."""
        ranks: list[int] = []
        for group, selector in zip(self.holders, layout.selectors(marked.shape)):
            if marked[selector].any():
                ranks += group
        return ranks


def copies_of(held: Held, layout: Layout, shape: Shape, rounding: DType | None) -> Iterator[Copy]:
    """Every copy, with pending reductions carried out. Their terms were rounded to `rounding`."""
    selectors, block_of = layout.selectors(shape), dict(zip(layout.ranks, layout.blocks))
    replicas: list[list[tuple[int, ...]]] = [[] for _ in selectors]
    for group in layout.groups(layout.partial):
        replicas[block_of[group[0]]].append(group)
    summed = rounding is not None and layout.partial and layout.reduction in ("sum", "mean")
    for holders in zip(*replicas):
        terms = [[wide(held[rank]) for rank in group] for group in holders]
        blocks = [combine(own, layout.reduction) for own in terms]
        whole = np.empty(shape, np.result_type(*{block.dtype for block in blocks}))
        slack: Any = np.zeros(shape) if summed else 0.0
        for selector, block, own in zip(selectors, blocks, terms):
            whole[selector] = block
            if summed:
                total = combine([np.abs(term) for term in own], layout.reduction)
                slack[selector] = limits(rounding)[0] * np.nan_to_num(total, posinf=0)
        yield Copy(whole, holders, slack)


def misshapen(held: Held, layout: Layout, shape: Shape) -> dict[int, Shape]:
    """The ranks whose shards have the wrong shape, lowest first, with the right one."""
    shapes = layout.shapes(shape)
    places = sorted(zip(layout.ranks, layout.blocks))
    return {rank: shapes[block] for rank, block in places if held[rank].shape != shapes[block]}
