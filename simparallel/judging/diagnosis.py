"""Turns a difference into a Mismatch that says where it is, and what it looks like."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from simparallel.bus import Shards
from simparallel.dtypes import wide
from simparallel.errors import Mismatch
from simparallel.host.types import Array
from simparallel.judging import patterns
from simparallel.judging.compare import Difference, Dissent, compare, identical
from simparallel.layout import Layout, part
from simparallel.layout.names import show_ranks


class Subject(NamedTuple):
    """What is being compared: a description, and the operator, phase and step it belongs to."""

    what: str
    operator: str = ""
    phase: str = ""
    step: int = 0


def of_values(
    subject: Subject, difference: Difference, layout: Layout, cause: str = ""
) -> Mismatch:
    """Without a `cause`, one is looked for."""
    actual, expected, allowed, wrong = difference
    boxes = layout.boxes(wrong.shape)
    ranks = [rank for rank, block in zip(layout.ranks, layout.blocks) if wrong[boxes[block]].any()]
    index = worst_index(difference)
    cause = cause or patterns.cause(actual, expected, allowed, layout)
    return _mismatch(subject, ranks, cause, index, _element(difference, index))


def of_held(
    subject: Subject,
    difference: Difference,
    ranks: Iterable[int],
    cause: str,
    holder: Callable[[tuple[int, ...]], str],
    when: str = "",
) -> Mismatch:
    """Of shards from anywhere. `holder(index)` says where an element lies, as in "on rank 2"."""
    index, wrong = worst_index(difference), difference.wrong
    count = f"Wrong elements: {np.count_nonzero(wrong)} of {wrong.size}"
    detail = f"{_element(difference, index, holder(index))}. {count}"
    return _mismatch(subject, ranks, cause, index, detail, when=when)


def _element(difference: Difference, index: tuple[int, ...], holder: str = "") -> str:
    actual, expected, allowed, wrong = difference
    found = f"{actual[index]} {holder}" if holder else f"{actual[index]}"
    limit = float(np.broadcast_to(allowed, wrong.shape)[index])
    return f"{found}, expected {expected[index]} (allowed {limit:.1g})"


def worst_index(difference: Difference) -> tuple[int, ...]:
    actual, expected, _, wrong = difference
    with np.errstate(all="ignore"):
        error = np.nan_to_num(np.abs(actual.astype(float) - expected), nan=np.inf)
    return tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)))


def of_form(subject: Subject, problem: str) -> Mismatch:
    """The fault is not in the values: a shard has the wrong shape or dtype, say."""
    what, operator, phase, step = subject
    message = f"{what} is malformed in the {phase} pass of step {step}: {problem}."
    return Mismatch(message, operator=operator, phase=phase, step=step, cause=problem)


def of_replicas(
    subject: Subject,
    whole: Array,
    layout: Layout,
    shards: Shards,
    pair: Dissent,
    truth: tuple[Array, Any] | None = None,
) -> Mismatch:
    """`truth` is the expected array and its allowed error. It tells which ranks are to blame."""
    cause = f"replicas differ: ranks {pair.first} and {pair.second} should hold the same bits"
    ranks, shown, limit = list(pair), pair.second, 0.0
    if truth and all(shards[rank].shape == shards[pair.first].shape for rank in pair):
        expected, allowed = truth[0], np.broadcast_to(truth[1], whole.shape)
        box, blocks = layout.box(whole.shape, pair.first), dict(zip(layout.ranks, layout.blocks))
        right = part(expected, box), part(allowed, box)
        holders = [rank for rank, block in blocks.items() if block == blocks[pair.first]]
        copies = [wide(shards[rank]) for rank in holders]
        if all(copy.shape == right[0].shape for copy in copies):
            wrong = [rank for rank, copy in zip(holders, copies) if compare(copy, *right)[1]]
            if wrong:
                ranks, shown, whole, limit = (
                    wrong,
                    wrong[0],
                    expected,
                    float(right[1].max(initial=0)),
                )
                why = patterns.cause_among_replicas(copies, *right)
                why = why or patterns.cause(wide(shards[shown]), *right)
                if why:
                    cause += f", and {why}"
    index, detail = _shard_difference(whole, layout, shards, shown, limit)
    return _mismatch(subject, ranks, cause, index, detail)


def of_movement(
    subject: Subject, whole: Array, layout: Layout, shards: Shards, ranks: list[int]
) -> Mismatch:
    """These ranks do not hold their boxes of `whole`, which was only to be moved."""
    index, detail = _shard_difference(whole, layout, shards, ranks[0])
    actual, boxes = np.array(wide(whole)), [layout.box(whole.shape, rank) for rank in ranks]
    for rank, box in reversed(list(zip(ranks, boxes))):
        if part(actual, box).shape == shards[rank].shape:
            actual[box] = wide(shards[rank])
    plain = layout.with_dims(layout.dims)
    why = patterns.cause(actual, wide(whole), 0, plain)
    blocks = dict(zip(layout.ranks, layout.blocks))
    peers = [shards[rank] for rank, block in blocks.items() if block == blocks[ranks[0]]]
    cause = "it changed on the way between ranks"
    if not all(identical(peer, peers[0]) for peer in peers):
        cause += ", so that replicas differ"
    if why:
        cause += f", and {why}"
    return _mismatch(subject, ranks, cause, index, detail)


def _shard_difference(
    whole: Array, layout: Layout, shards: Shards, rank: int, allowed: float = 0
) -> tuple[tuple[int, ...], str]:
    box = layout.box(whole.shape, rank)
    actual, expected = wide(shards[rank]), wide(part(whole, box))
    if actual.shape != expected.shape:
        return (), f"a shard of shape {actual.shape}, expected {expected.shape}"
    _, difference = compare(actual, expected, 0)
    if difference is None:  # the dtypes differ, or the signs of a zero
        return (), f"{shards[rank].dtype} with other bits on rank {rank}, but equal values"
    local = worst_index(difference)
    index = tuple(int(span.start + i) for span, i in zip(box, local))
    return index, _element(difference._replace(allowed=allowed), local, f"on rank {rank}")


def _mismatch(
    subject: Subject,
    ranks: Iterable[int],
    cause: str,
    index: Iterable[SupportsInt],
    detail: str,
    *,
    when: str | None = None,
) -> Mismatch:
    ranks, place = tuple(sorted(ranks)), tuple(map(int, index))
    if when is None:
        when = f" in the {subject.phase} pass of step {subject.step}"
    headline = f"{subject.what} differs on {show_ranks(ranks)}{when}"
    if cause:
        headline += f": {cause}"
    return Mismatch(
        f"{headline}. Worst element {list(place)}: {detail}.",
        operator=subject.operator,
        phase=subject.phase,
        step=subject.step,
        ranks=ranks,
        index=place,
        cause=cause,
    )
