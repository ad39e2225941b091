"""assert_shards: shards from anywhere, against the values that they should hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.errors import Inconclusive, Mismatch
from simparallel.foreign.expectation import (
    Disturb,
    Expectation,
    Results,
    kept,
    prepared,
    snapshot,
    undisturbed,
)
from simparallel.foreign.judge import Judge
from simparallel.host.buffers import Array
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks
from simparallel.runtime.arrays import as_array
from simparallel.runtime.sharded import ShardedArray, require_layout

# What merely storing a right value in 16 bits may cost.
_STORED = 2.0**-8


def assert_shards(
    shards: Any,
    expected: Any,
    layout: Layout,
    *,
    inputs: Sequence[Any] | None = None,
    exact: bool = False,
) -> None:
    """Raise Mismatch unless `shards` are `expected` as it lies in `layout`, on every replica.

    `shards` has one array per rank, from the lowest rank up, or is a dict by rank. `expected` is
    the whole tensor, or a NumPy function of `inputs`, which gives each element a tolerance of its
    own. With `exact` there is no tolerance; without it, raises Inconclusive if only zeros,
    infinities and NaN were compared, or if rounding could hide a rank's fault.
    """
    __tracebackhide__ = True
    given = {
        rank: snapshot(x, f"The array on rank {rank}") if callable(expected) else x
        for rank, x in by_rank(shards, layout).items()
    }
    require_right(judge_of(expected, inputs, exact), given, layout)


def judge_of(expected: Any, inputs: Sequence[Any] | None, exact: bool) -> Judge:
    if callable(expected) != (inputs is not None):
        raise TypeError("Give expected as an array, or as a function together with its inputs=.")
    if inputs is None:
        return Judge(Expectation({0: as_array(expected, "expected")}), 0, exact=exact)
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a tuple of arrays, not {type(inputs).__name__}.")
    arrays = [as_array(x, f"Input {i}") for i, x in enumerate(inputs)]

    def rerun(disturb: Disturb, float64: bool) -> Results:
        found = expected(*[prepared(x, disturb, float64) for x in arrays])
        return {0: kept(found, "The result of expected")}

    expectation = Expectation(rerun(undisturbed, True), rerun, arrays)
    return Judge(expectation, 0, [x.dtype for x in arrays], exact)


def require_right(judge: Judge, given: Mapping[int, Any], layout: Layout) -> None:
    __tracebackhide__ = True
    layout.require_fit(judge.expected.shape, "expected")
    held = as_shards(given, "The array")
    shapes = layout.shapes(judge.expected.shape)
    for rank, block in zip(layout.ranks, layout.blocks):
        if isinstance(given[rank], list | tuple) and 0 in shapes[block] and not held[rank].size:
            held[rank] = np.empty(shapes[block], judge.expected.dtype)  # [] has no shape of its own
    finding = judge.require(held, layout, "The array")
    if judge.exact:
        return
    if not finding.shown:
        raise Inconclusive(
            "Every expected value is zero, infinite, NaN or lost in rounding, so nothing was "
            "shown. To assert just these values, pass exact=True."
        )
    if finding.coarse and finding.error > max(0.5 / len(held), _STORED):
        raise Inconclusive(
            f"The array is off by {finding.error:.1%}. In 16 bits that may be rounding, or the "
            f"share of one of the {len(held)} ranks."
        )
    if not judge.expectation.measured and (unseen := judge.unseen(held, layout)):
        raise Inconclusive(
            f"The array differs on {show_ranks(unseen)}, where all values are so small beside the "
            "others that it may be rounding. Give expected as a function of inputs= to tell."
        )


def by_rank(shards: Any, layout: Layout) -> dict[int, Any]:
    """One item for each of the layout's ranks."""
    require_layout(layout)
    ranks = sorted(layout.ranks)
    if isinstance(shards, ShardedArray):
        shards = {rank: shards.shard(rank) for rank in shards.layout.ranks}
    if isinstance(shards, Mapping):
        if set(shards) != set(ranks):
            raise ValueError(
                f"There are {len(shards)} shards, with the keys {list(shards)[:16]}, but the "
                f"layout has {len(ranks)}: {show_ranks(ranks)}."
            )
        return {rank: shards[rank] for rank in ranks}
    if not isinstance(shards, Iterable):
        raise TypeError(f"shards must list one array per rank, not be a {type(shards).__name__}.")
    if len(listed := list(shards)) != len(ranks):
        raise ValueError(
            f"There are {len(listed)} shards, but the layout has {len(ranks)} ranks. Give one "
            "shard per rank, replicas included."
        )
    return dict(zip(ranks, listed))


def as_shards(given: Mapping[int, Any], what: str) -> dict[int, Array]:
    """Each rank's item as an array. Those that come with a dtype must have the same one."""
    __tracebackhide__ = True
    held = {rank: as_array(x, f"{what} on rank {rank}") for rank, x in given.items()}
    typed = {held[rank].dtype: rank for rank in reversed(held) if hasattr(given[rank], "dtype")}
    if len(typed) > 1:
        listed = " and ".join(f"{dtype} on rank {rank}" for dtype, rank in reversed(typed.items()))
        raise Mismatch(f"{what} is {listed}.", ranks=tuple(sorted(typed.values())), cause="dtype")
    return held
