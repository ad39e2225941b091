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
    draws = [held[rank].reshape(-1).astype(float) for rank in ranks]
    bits = [draw > draw.mean() for draw in draws]
    if not any(row.any() for row in bits):
        raise Inconclusive("The draw is constant, so nothing was shown.")
    if constant := [rank for rank, row in zip(ranks, bits) if not row.any()]:
        raise Inconclusive(f"The draw is constant on {show_ranks(constant)}, and on no other.")
    if len(ranks) == 1:
        if layout.copies == 1:
            raise Inconclusive(f"Rank {ranks[0]} holds the whole draw, so nothing was compared.")
        return
    sizes = np.array([len(row) for row in bits])
    share = sum(np.count_nonzero(row) for row in bits) / sizes.sum()
    # Short shards are padded with zeros, so each pair is compared as far as both reach.
    scores = np.zeros((len(bits), sizes.max()))
    for padded, row in zip(scores, bits):
        padded[: len(row)] = (row - share) / math.sqrt(share * (1 - share))
    counts = np.minimum.outer(sizes, sizes)
    # Bernstein's bound on a sum of products, each of variance 1 and at most `peak`.
    odds, peak = math.log(len(ranks) ** 2 / _FALSE_ALARM), float(np.square(scores).max())
    limits = np.sqrt(2 * counts * odds) + 2 / 3 * peak * odds
    products = scores @ scores.T
    related = np.triu(np.abs(products) / limits, 1)
    a, b = np.unravel_index(np.argmax(related), related.shape)
    if related[a, b] > 1:
        count = counts[a, b]
        same = np.array_equal(draws[a][:count], draws[b][:count])
        raise Mismatch(
            f"The draw is not independent: ranks {ranks[a]} and {ranks[b]} hold different shards "
            f"of layout {layout}, so they need different seeds, but their values are "
            f"{'equal' if same else f'correlated ({products[a, b] / count:.2f})'}.",
            ranks=(ranks[a], ranks[b]),
            cause="correlated",
        )
    if np.any(products.diagonal() <= limits.diagonal()):
        raise Inconclusive(
            f"With {sizes.min()} elements a shard, even equal draws could be chance. Use larger "
            "shards."
        )
