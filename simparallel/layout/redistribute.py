"""The moves that turn one layout into another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from simparallel.host.types import Shape
from simparallel.layout.layout import Axes, Axis, Layout, ways
from simparallel.layout.routes import lacking, most_lacking

# "gather": all_gather and slices only. "alltoall": all_to_all too. "least": standard collectives
# where they move nothing needless, else a direct exchange, which meets the lower bound.
Policy = Literal["gather", "alltoall", "least"]
EXCHANGES = ("send_recv", "neighbor_exchange")
# Ways whose traffic differs by less than this many shards move equally much.
_TIE = 1e-9
REDUCTIONS = ("all_reduce", "reduce_scatter")


@dataclass(slots=True, unsafe_hash=True)  # freezing it would slow every plan
class Move:
    """One collective, or a local "slice", over `axes`.

    Shards are concatenated along dimension `joined` and divided along dimension `divided`.
    """

    kind: str
    source: Layout
    target: Layout
    axes: Axes = ()
    joined: int = -1
    divided: int = -1

    def bounds(self, shape: Shape) -> Sequence[int]:
        """Where a shard is cut along `divided`. They are alike in every group; a range if even."""
        size, blocks, count = shape[self.divided], self.target.splits[self.divided], ways(self.axes)
        if size % blocks == 0:
            return range(0, size // blocks * count + 1, size // blocks)
        spans = self.target.spans(self.divided, size)[:count]
        return (0, *[span.stop for span in spans])

    def elements(self, shape: Shape) -> int:
        """The elements that all ranks receive together; a reduction counts as a ring does."""
        if self.kind == "slice":
            return 0
        if self.kind in EXCHANGES:
            return lacking(shape, self.source, self.target)
        size = ways(self.axes)
        held = math.prod(shape) * (len(self.source.ranks) // math.prod(self.source.splits))
        if self.kind == "all_to_all":
            if shape[self.joined] % ways(self.source.dims[self.joined]):
                return lacking(shape, self.source, self.target)
            return held - held // size
        if self.kind in ("all_gather", "broadcast"):
            return held * (size - 1)
        return held // size * (size - 1) * (2 if self.kind == "all_reduce" else 1)

    def busiest(self, shape: Shape) -> float:
        """The elements that one rank waits for: in an exchange the most, otherwise the mean."""
        if self.kind in EXCHANGES:
            return most_lacking(shape, self.source, self.target)
        return self.elements(shape) / len(self.source.ranks)


def lower_bound(shape: Shape, source: Layout, target: Layout) -> int:
    """The fewest elements that the ranks must receive in total, however they communicate.

    Each rank must receive what it lacks. A pending reduction takes a message to add each further
    term, and then one for each further copy of the result.
    """
    if not source.partial:
        return lacking(shape, source, target)
    return math.prod(shape) * (ways(source.partial) - 1 + target.copies - 1)


def redistribute(
    shape: Shape, source: Layout, target: Layout, policy: Policy = "least"
) -> tuple[Move, ...]:
    """The moves from `source` to `target`, which must have no pending reduction.

    Every collective of a plan is chosen here: standard ones if they serve, and otherwise an
    all_reduce of what is pending, followed by a direct exchange.
    """
    if not source.partial and source.dims == target.dims and source == target:
        return ()
    if source.ranks == target.ranks and not (source.ranges or target.ranges):
        moves = _standard(source, target, policy)
        uneven = []
        for dim, size in enumerate(shape):
            if size % source.splits[dim] or size % target.splits[dim]:
                uneven.append(dim)
        if moves is not None and not uneven:
            return moves
        if moves and source.split == target.split and _whole_dims(moves, uneven):
            return tuple(_as_broadcast(move, shape) for move in moves)
    if source.partial:
        reduced = Layout(source.ranks, source.dims, split=source.split, ranges=source.ranges)
        first = Move("all_reduce", source, reduced, source.partial)
        return (first, *redistribute(shape, reduced, target, policy))
    halo = target.ranges and (source.ranks, source.dims) == (target.ranks, target.dims)
    return (Move("neighbor_exchange" if halo else "send_recv", source, target),)


def _whole_dims(moves: tuple[Move, ...], uneven: list[int]) -> bool:
    """Uneven blocks do not nest, so such a dimension may only go to or from being whole."""
    for dim in uneven:
        ends = ((), moves[0].source.dims[dim], moves[-1].target.dims[dim])
        for move in moves:
            before, after = move.source.dims[dim], move.target.dims[dim]
            if after not in ends or (before and after and before != after):
                return False
    return True


def _as_broadcast(move: Move, shape: Shape) -> Move:
    """An all_gather to which only the first rank contributes is a broadcast."""
    if move.kind == "all_gather" and shape[move.joined] == 1:
        return replace(move, kind="broadcast")
    return move


@lru_cache(maxsize=1 << 15)
def _standard(source: Layout, target: Layout, policy: Policy) -> tuple[Move, ...] | None:
    """Standard collectives, for sizes that divide; None if an exchange is to be used."""
    marks = _marks(source.dims + (source.partial,)) | _marks(target.dims)
    if (ladder := _ladder(marks)) is not None:
        return _Walk(source, target, ladder, policy).run()
    if policy == "least":
        return None
    # 2x3 and 3x2 have no common refinement, so only the axes that both have can stay.
    shared = source.with_dims(tuple(map(_common, source.dims, target.dims)))
    there = _Walk(source, shared, None, policy).run()
    back = _Walk(shared, target, None, policy).run()
    return (*there, *back) if there is not None and back is not None else None


@lru_cache(maxsize=1 << 12)
def _marks(dims: tuple[Axes, ...]) -> frozenset[int]:
    """The strides at which these axes begin and end."""
    return frozenset(x for axes in dims for size, stride in axes for x in (stride, stride * size))


@lru_cache(maxsize=256)
def _ladder(marks: frozenset[int]) -> tuple[int, ...] | None:
    """The marks in order, if each divides the next."""
    ladder = tuple(sorted(marks))
    return None if any(high % low for low, high in itertools.pairwise(ladder)) else ladder


@lru_cache(maxsize=1 << 12)
def _differing(first: Axes, second: Axes) -> tuple[Axes, Axes]:
    """What is left of two dimensions without the major axes on which they agree."""
    count = len(_common(first, second))
    return first[count:], second[count:]


def _common(first: Axes, second: Axes) -> Axes:
    """The major axes on which two dimensions agree."""
    count = 0
    while count < min(len(first), len(second)) and first[count] == second[count]:
        count += 1
    return first[:count]


class _Step(NamedTuple):
    """A Move without its layouts."""

    kind: str
    axes: Axes
    joined: int = -1
    divided: int = -1


class _Way(NamedTuple):
    """Steps, with the elements that a rank receives in them, as a multiple of its shard."""

    received: float
    collectives: int
    steps: tuple[_Step, ...]

    def beats(self, other: _Way) -> bool:
        if abs(self.received - other.received) < _TIE:
            return self.collectives < other.collectives
        return self.received < other.received


# For each dimension, the axes that it has yet to give up, and those that it has yet to take.
_Todo = tuple[tuple[Axes, Axes], ...]


def _after(todo: _Todo, step: _Step) -> _Todo:
    changed = list(todo)
    if step.joined >= 0:
        surplus, wanted = todo[step.joined]
        changed[step.joined] = surplus[: -len(step.axes)], wanted
    if step.divided >= 0:
        _, wanted = todo[step.divided]
        changed[step.divided] = (), wanted[len(step.axes) :]
    return tuple(changed)


def _shrinking(todo: _Todo, partial: Axes) -> _Step | None:
    """A slice, or else a reduction. Nothing is gained by putting one off."""
    busy, takers = set(partial), []
    for dim, (surplus, wanted) in enumerate(todo):
        if surplus:
            busy.update(surplus)
        elif wanted:
            takers.append((dim, wanted))
    for dim, wanted in takers:
        if wanted[0] not in busy:
            free = itertools.takewhile(lambda axis: axis not in busy, wanted)
            return _Step("slice", tuple(free), divided=dim)
    for dim, wanted in takers:
        if wanted[0] in partial:
            pending = itertools.takewhile(lambda axis: axis in partial, wanted)
            return _Step("reduce_scatter", tuple(pending), divided=dim)
    return _Step("all_reduce", partial) if partial else None


def _choices(todo: _Todo, policy: Policy) -> list[_Step]:
    """The steps that give up some minor axes of one dimension."""
    needed: Axes = ()
    for _, wanted in todo:
        needed += wanted
    steps = []
    for giver, (surplus, _) in enumerate(todo):
        for count in range(len(surplus), 0, -1):
            axes = surplus[-count:]
            if policy != "gather":
                for taker, (blocked, wanted) in enumerate(todo):
                    if not blocked and wanted[:count] == axes:
                        steps.append(_Step("all_to_all", axes, joined=giver, divided=taker))
            # A gather stops early only to free an axis, or to leave one for an all_to_all.
            if count == len(surplus) or axes[0] in needed or surplus[-count - 1] in needed:
                steps.append(_Step("all_gather", axes, joined=giver))
    return steps


@lru_cache(maxsize=1 << 15)
def _cheapest(todo: _Todo, policy: Policy) -> _Way:
    """The steps that move the fewest elements, and of those the ones with fewest collectives."""
    if step := _shrinking(todo, ()):
        rest = _cheapest(_after(todo, step), policy)
        return _Way(rest.received / ways(step.axes), rest.collectives, (step, *rest.steps))
    best = None
    for step in _choices(todo, policy):
        rest, size = _cheapest(_after(todo, step), policy), ways(step.axes)
        if step.kind == "all_gather":  # which also multiplies the shard that the rest moves
            received = size - 1 + rest.received * size
        else:
            received = 1 - 1 / size + rest.received
        way = _Way(received, rest.collectives + 1, (step, *rest.steps))
        if best is None or way.beats(best):
            best = way
    return best or _Way(0.0, 0, ())


def _frugal(steps: Sequence[_Step]) -> bool:
    """Whether no rank receives an element that it drops or passes on."""
    kinds = [step.kind for step in steps]
    after_slices = list(itertools.dropwhile(lambda kind: kind == "slice", kinds))
    return after_slices == ["all_to_all"] or all(kind == "all_gather" for kind in after_slices)


@lru_cache(maxsize=1 << 12)
def _refined(axes: Axes, marks: tuple[int, ...]) -> Axes:
    """The same axes, cut at each of these strides."""
    atoms = []
    for size, stride in axes:
        inside = [mark for mark in marks if stride <= mark <= stride * size]
        atoms += [Axis(high // low, low) for low, high in itertools.pairwise(inside)][::-1]
    return tuple(atoms)


class _Walk:
    """Steps from one layout to another over a common refinement of their axes.

    In each step a dimension gives up axes that the target lacks there, or takes ones that it has.
    """

    def __init__(
        self, source: Layout, target: Layout, marks: tuple[int, ...] | None, policy: Policy
    ) -> None:
        self.source, self.target, self.marks, self.policy = source, target, marks, policy
        self.start = list(map(self.refine, source.dims))
        self.goal = list(map(self.refine, target.dims))
        self.dims = list(self.start)
        self.partial = self.refine(source.partial)
        self.moves: list[Move] = []

    def refine(self, axes: Axes) -> Axes:
        return _refined(axes, self.marks) if axes and self.marks else axes

    def run(self) -> tuple[Move, ...] | None:
        todo = tuple(map(_differing, self.start, self.goal))
        steps, partial = [], self.partial
        while partial and (step := _shrinking(todo, partial)):
            steps.append(step)
            todo = _after(todo, step)
            partial = tuple([axis for axis in partial if axis not in step.axes])
        rest = _cheapest(todo, self.policy).steps
        if self.policy == "least" and not _frugal(rest):
            # Reduce as far as possible with collectives, and exchange what is left.
            if not steps:
                return None
            for step in steps:
                self.emit(*step)
            return (*self.moves, Move("send_recv", self.moves[-1].target, self.target))
        steps += rest
        for step in steps[:-1]:
            self.emit(*step)
        if steps:  # the last move ends in the target's own axes, which are not refined
            kind, axes, joined, divided = steps[-1]
            before = self.moves[-1].target if self.moves else self.source
            after = before.with_dims(self.target.dims)
            self.moves.append(Move(kind, before, after, axes, joined, divided))
        return tuple(self.moves)

    def emit(self, kind: str, axes: Axes, joined: int, divided: int) -> None:
        if joined >= 0:
            self.dims[joined] = self.dims[joined][: -len(axes)]
        if divided >= 0:
            self.dims[divided] += axes
        if self.partial:
            self.partial = tuple([axis for axis in self.partial if axis not in axes])
        dims = list(self.dims)
        for dim, now in enumerate(dims):  # one that is at either end keeps that end's own axes
            if now == self.goal[dim]:
                dims[dim] = self.target.dims[dim]
            elif now == self.start[dim]:
                dims[dim] = self.source.dims[dim]
        before = self.moves[-1].target if self.moves else self.source
        after = before.with_dims(tuple(dims), self.partial)
        self.moves.append(Move(kind, before, after, axes, joined, divided))
