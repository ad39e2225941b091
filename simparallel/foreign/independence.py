"""assert_independent: random shards, such as dropout masks, which have no one right value."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simparallel.errors import Inconclusive, Mismatch
from simparallel.foreign.shards import as_shards, by_rank
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks

# The chance that independent shards are reported.
_FALSE_ALARM = 1e-9
# Enough elements of a shard to tell a correlation of 0.05.
_SAMPLE = 1 << 15


def assert_independent(shards: Any, layout: Layout) -> None:
    """Raise Mismatch unless replicas hold the same random draw, and other shards unrelated ones.

    Elements must be drawn alike and independently. Raises Inconclusive if shards are so small or
    so constant that even equal ones could be chance.
    """
    __tracebackhide__ = True
    held = as_shards(by_rank(shards, layout), "The draw")
    if layout.partial:
        raise ValueError(f"A random draw has no pending reduction, but the layout is {layout}.")
    first: dict[int, int] = {}
    for rank, block in sorted(zip(layout.ranks, layout.blocks)):
        if held[rank].ndim != len(layout.dims):
            raise ValueError(
                f"The layout {layout} does not fit a shard of shape {held[rank].shape}."
            )
        other = first.setdefault(block, rank)
        if not np.array_equal(held[rank], held[other], equal_nan=True):
            raise Mismatch(
                f"The draw's replicas differ: ranks {other} and {rank} hold the same shard of "
                f"layout {layout}, so they need the same seed.",
                ranks=(other, rank),
                cause="replicas differ",
            )
    ranks = [rank for rank in first.values() if held[rank].size]
    count = min([_SAMPLE, *[held[rank].size for rank in ranks]]) if ranks else 0
    values = np.array([held[rank].reshape(-1)[:count] for rank in ranks], float)
    bits = values > values.mean(axis=1, keepdims=True) if count else values
    if not bits.any():
        raise Inconclusive("The draw is constant, so nothing was shown.")
    if constant := [rank for rank, row in zip(ranks, bits) if not row.any()]:
        raise Inconclusive(f"The draw is constant on {show_ranks(constant)}, and on no other.")
    if len(ranks) == 1:
        return
    share = float(bits.mean())
    scores = (bits - share) / math.sqrt(share * (1 - share))
    # Bernstein's bound on a sum of `count` products, each of variance 1 and at most `peak`.
    odds, peak = math.log(len(ranks) ** 2 / _FALSE_ALARM), float(np.square(scores).max())
    limit = math.sqrt(2 * count * odds) + 2 / 3 * peak * odds
    products = scores @ scores.T
    related = np.triu(np.abs(products), 1)
    a, b = np.unravel_index(np.argmax(related), related.shape)
    if related[a, b] > limit:
        same = np.array_equal(values[a], values[b])
        raise Mismatch(
            f"The draw is not independent: ranks {ranks[a]} and {ranks[b]} hold different shards "
            f"of layout {layout}, so they need different seeds, but their values are "
            f"{'equal' if same else f'correlated ({products[a, b] / count:.2f})'}.",
            ranks=(ranks[a], ranks[b]),
            cause="correlated",
        )
    if products.diagonal().min() <= limit:
        raise Inconclusive(
            f"With {count} elements a shard, even equal draws could be chance. Use larger shards."
        )
