"""Lays ranks' tensors side by side, in rank order, to make up tensors of the twin."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel.torch.twin.inbox import Source
from simparallel.torch.twin.targets import ALL, Piece, Proposal, Target, compacted


def _groupings(sources: Sequence[Source]) -> list[list[list[Source]]]:
    """Ways to group ranks' tensors into copies of one shard, the likeliest first."""

    def by(key: Callable[[Source], Any]) -> list[list[Source]]:
        groups: dict[Any, list[Source]] = defaultdict(list)
        for source in sources:
            groups[key(source)].append(source)
        return list(groups.values())

    def gradient(source: Source) -> Any:
        return source.steps[0].held.gradient if source.steps else None

    ways = [by(lambda x: x.about.value), by(lambda x: (x.about.value, gradient(x))), by(id)]
    for count in range(1, len(sources)):
        if len(sources) % count == 0:
            ways.append([list(sources[start::count]) for start in range(count)])
    return ways


def side_by_side(target: Target, sources: Sequence[Source], blocks: int = 1) -> list[Piece]:
    """Pieces that make up the whole along one dimension, or flat and padded; else none."""
    shape = target.shape
    if all(source.about.shape == shape for source in sources):
        return [Piece(source, ALL, ALL) for source in sources]
    for groups in _groupings(sources):
        if any(x.about.shape != group[0].about.shape for group in groups for x in group):
            continue
        shapes = [group[0].about.shape for group in groups]
        for dim in range(len(shape)):
            others = shape[:dim] + shape[dim + 1 :]
            alike = all(len(x) == len(shape) and x[:dim] + x[dim + 1 :] == others for x in shapes)
            if alike and sum(x[dim] for x in shapes) == shape[dim]:
                return _along(target, groups, dim, blocks)
        spare = sum(map(math.prod, shapes)) - target.size
        if all(len(x) == 1 for x in shapes) and 0 <= spare < len(groups):
            return _flat(target, groups)
    return []


def _along(target: Target, groups: list[list[Source]], dim: int, blocks: int) -> list[Piece]:
    numbers, pieces, start = target.numbers(), [], 0
    lines = np.arange(target.shape[dim]).reshape(blocks, -1)
    for group in groups:
        stop = start + group[0].about.shape[dim] // blocks
        places = compacted(numbers.take(lines[:, start:stop].ravel(), dim))
        pieces += [Piece(source, ALL, places) for source in group]
        start = stop
    return pieces


def _flat(target: Target, groups: list[list[Source]]) -> list[Piece]:
    pieces, start = [], 0
    for group in groups:
        count = min(group[0].initial.size, target.size - start)
        pieces += [Piece(x, slice(0, count), slice(start, start + count)) for x in group]
        start += count
    return pieces


def by_name(targets: Sequence[Target], sources: Sequence[Source]) -> Proposal:
    """Each tensor from those of its name. The nth of a name on the twin goes with a rank's nth."""
    named: dict[tuple[str, int], list[Source]] = defaultdict(list)
    counts: dict[tuple[int, str], int] = defaultdict(int)
    for source in sources:
        named[source.name, counts[source.rank, source.name]].append(source)
        counts[source.rank, source.name] += 1
    proposal = {}
    for target in targets:
        holders = named[target.name, counts[-1, target.name]]
        counts[-1, target.name] += 1
        if holders and (pieces := side_by_side(target, holders)):
            proposal[target] = pieces
    return proposal


def renumbered(targets: Sequence[Target], sources: Sequence[Source]) -> Proposal:
    """Layers or experts that each rank numbers from 0, and that differ in one number of a name."""
    proposal: Proposal = {}
    for position in range(max((x.name.count(".") for x in targets), default=0)):
        families: dict[Any, tuple[list[Target], list[Source]]] = defaultdict(lambda: ([], []))
        for target in targets:
            if target not in proposal and (family := _family(target.name, position)):
                families[family][0].append(target)
        for source in sources:
            if family := _family(source.name, position):
                families[family][1].append(source)
        for wanted, held in families.values():
            if len(wanted) > 1 and len({source.name for source in held}) < len(wanted):
                proposal |= in_order(wanted, held)
    return proposal


def _family(name: str, position: int) -> tuple[str, ...]:
    """A name without the number at a position. Empty if it has none there."""
    parts = name.split(".")
    if position < len(parts) and parts[position].isdecimal():
        return (*parts[:position], "#", *parts[position + 1 :])
    return ()


def in_order(targets: Sequence[Target], sources: Sequence[Source]) -> Proposal:
    """The stages' tensors, one stage after another, are the twin's in its order."""
    lists: dict[int, list[Source]] = defaultdict(list)
    for source in sources:
        lists[source.rank].append(source)

    def values(held: list[Source]) -> Any:
        return tuple(source.about.value for source in held)

    def gradients(held: list[Source]) -> Any:
        return values(held), tuple(x.steps[0].held.gradient for x in held if x.steps)

    for key in (values, gradients, id):
        stages: dict[Any, list[list[Source]]] = defaultdict(list)
        for held in lists.values():
            stages[key(held)].append(held)
        copies = [copies for stage in stages.values() for copies in zip(*stage)]
        if [x[0].about.shape for x in copies] == [target.shape for target in targets]:
            return {
                target: [Piece(source, ALL, ALL) for source in holders]
                for target, holders in zip(targets, copies)
            }
    return {}
