"""assert_shards: shards from anywhere, against the values that they should hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.dtypes import DType
from simparallel.errors import Inconclusive, Mismatch
from simparallel.host.types import Array
from simparallel.judging.diagnosis import Subject
from simparallel.judging.expectation import (
    Disturb,
    Expectation,
    Results,
    kept,
    prepared,
    snapshot,
    undisturbed,
)
from simparallel.judging.judge import Judge
from simparallel.judging.verdicts import decide
from simparallel.layout import Layout
from simparallel.layout.names import show_ranks
from simparallel.operators.custom import without_kernels
from simparallel.sharded.array import ShardedArray, require_layout
from simparallel.sharded.conversion import as_array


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
    infinities and NaN were compared, or if an error may be either rounding or a fault.
    """
    __tracebackhide__ = True
    given = {
        rank: snapshot(x, f"The array on rank {rank}") if callable(expected) else x
        for rank, x in by_rank(shards, layout).items()
    }
    require_right(judge_of(expected, inputs, exact=exact), given, layout)


def judge_of(expected: Any, inputs: Sequence[Any] | None, *, exact: bool) -> Judge:
    if callable(expected) != (inputs is not None):
        raise TypeError("Give expected as an array, or as a function together with its inputs=.")
    if inputs is None:
        return Judge(Expectation({0: as_array(expected, "expected")}), 0, exact=exact)
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs must be a tuple of arrays, not {type(inputs).__name__}.")
    arrays = [as_array(x, f"Input {i}") for i, x in enumerate(inputs)]

    def rerun(disturb: Disturb, *, float64: bool) -> Results:
        with without_kernels():
            found = expected(*[prepared(x, disturb, float64=float64) for x in arrays])
        return {0: kept(found, "The result of expected")}

    expectation = Expectation(rerun(undisturbed, float64=True), rerun, arrays)
    return Judge(expectation, 0, [x.dtype for x in arrays], exact=exact)


def require_right(judge: Judge, given: Mapping[int, Any], layout: Layout) -> None:
    __tracebackhide__ = True
    layout.require_fit(judge.expected.shape, "expected")
    held = as_shards(given, "The array")
    shapes = layout.shapes(judge.expected.shape)
    for rank, block in zip(layout.ranks, layout.blocks):
        if isinstance(given[rank], list | tuple) and 0 in shapes[block] and not held[rank].size:
            held[rank] = np.empty(shapes[block], judge.expected.dtype)  # [] has no shape of its own
    remedy = "To tell, pass a function as expected, with its inputs=."
    if judge.expectation.measured:
        remedy = "To tell, run the code under test in float32."
    finding = decide(judge, held, layout, Subject("The array"), remedy)
    if not (finding.shown or judge.exact):
        raise Inconclusive(
            "Every expected value is zero, infinite, NaN or lost in rounding, so nothing was "
            "shown. To assert just these values, pass exact=True."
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
    typed: dict[DType, int] = {}
    for rank, array in held.items():
        if hasattr(given[rank], "dtype"):
            typed.setdefault(array.dtype, rank)
    if len(typed) > 1:
        listed = " and ".join(f"{dtype} on rank {rank}" for dtype, rank in typed.items())
        raise Mismatch(f"{what} is {listed}.", ranks=tuple(sorted(typed.values())), cause="dtype")
    return held
