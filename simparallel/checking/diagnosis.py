"""Turns a difference into a Mismatch that says where it is."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple, SupportsInt

import numpy as np

from simparallel.bus import Shards
from simparallel.checking.compare import Difference, Dissent
from simparallel.errors import Mismatch
from simparallel.host.buffers import Array
from simparallel.layout import Layout, part
from simparallel.reference import wide


class Subject(NamedTuple):
    """What is being compared: a description, and the operator, phase and step it belongs to."""

    what: str
    operator: str
    phase: str
    step: int


def of_values(subject: Subject, difference: Difference, layout: Layout) -> Mismatch:
    actual, expected, allowed, wrong = difference
    boxes = layout.boxes(wrong.shape)
    ranks = [rank for rank, block in zip(layout.ranks, layout.blocks) if wrong[boxes[block]].any()]
    error = np.nan_to_num(np.abs(actual.astype(float) - expected), nan=np.inf)
    index = np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)
    limit = float(np.broadcast_to(allowed, wrong.shape)[index])
    detail = f"{actual[index]}, expected {expected[index]} (allowed {limit:.1g})"
    return _mismatch(subject, ranks, "", index, detail)


def of_replicas(
    subject: Subject, whole: Array, layout: Layout, shards: Shards, pair: Dissent
) -> Mismatch:
    index, detail = _first_difference(whole, layout, shards, pair.second)
    cause = f"replicas differ: ranks {pair.first} and {pair.second} should hold the same bits"
    return _mismatch(subject, pair, cause, index, detail)


def of_movement(
    subject: Subject, whole: Array, layout: Layout, shards: Shards, ranks: list[int]
) -> Mismatch:
    index, detail = _first_difference(whole, layout, shards, ranks[0])
    return _mismatch(subject, ranks, "it changed on the way between ranks", index, detail)


def _first_difference(
    whole: Array, layout: Layout, shards: Shards, rank: int
) -> tuple[tuple[int, ...], str]:
    box = layout.box(whole.shape, rank)
    actual, expected = wide(shards[rank]), wide(part(whole, box))
    if actual.shape != expected.shape:
        return (), f"a shard of shape {actual.shape}, expected {expected.shape}"
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    local = np.unravel_index(np.argmin(same), same.shape)
    index = tuple(int(span.start + i) for span, i in zip(box, local))
    return index, f"{actual[local]} on rank {rank}, expected {expected[local]} (allowed 0)"


def _mismatch(
    subject: Subject, ranks: Iterable[int], cause: str, index: Iterable[SupportsInt], detail: str
) -> Mismatch:
    ranks, index = tuple(sorted(ranks)), tuple(map(int, index))
    return Mismatch(
        f"{subject.what} differs on {show_ranks(ranks)} in the {subject.phase} pass of step "
        f"{subject.step}{': ' + cause if cause else ''}. Worst element {list(index)}: {detail}.",
        operator=subject.operator,
        phase=subject.phase,
        step=subject.step,
        ranks=ranks,
        index=index,
        cause=cause,
    )


def show_ranks(ranks: Iterable[int]) -> str:
    """Sorted ranks as "rank 3" or "ranks 0-3, 6"."""
    runs = [
        [r for _, r in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    text = ", ".join(parts[:8]) + (", ..." if len(parts) > 8 else "")
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {text}"
