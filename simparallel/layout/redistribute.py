"""The moves that turn one layout into another."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Literal, NamedTuple

from simparallel.layout.layout import Axes, Axis, Layout, Shape, ways
from simparallel.layout.routes import lacking

# "gather": all_gather and slices only. "alltoall": all_to_all too. "least": standard collectives
# where they move nothing needless, else a direct exchange, which meets the lower bound.
Policy = Literal["gather", "alltoall", "least"]
EXCHANGES = ("send_recv", "neighbor_exchange")


class Move(NamedTuple):
    """One collective, or a local "slice", over `axes`.

    Shards are concatenated along dimension `joined` and divided along dimension `divided`.
    """

    kind: str
    source: Layout
    target: Layout
    axes: Axes = ()
    joined: int = -1
    divided: int = -1

    def bounds(self, shape: Shape) -> tuple[int, ...]:
        """Where a shard is cut along `divided`. They are the same in every group."""
        spans = self.target.spans(self.divided, shape[self.divided])[: ways(self.axes)]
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


def redistribute(
    shape: Shape, source: Layout, target: Layout, policy: Policy = "least"
) -> tuple[Move, ...]:
    """The moves from `source` to `target`, which must have no pending reduction."""
    if source == target:
        return ()
    if source.ranks == target.ranks and not (source.ranges or target.ranges):
        moves = _standard(source, target, policy)
        uneven = [
            dim
            for dim, size in enumerate(shape)
            if size % ways(source.dims[dim]) or size % ways(target.dims[dim])
        ]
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
        return move._replace(kind="broadcast")
    return move


@lru_cache(maxsize=8192)
def _standard(source: Layout, target: Layout, policy: Policy) -> tuple[Move, ...] | None:
    """Standard collectives, for sizes that divide; None if an exchange is to be used."""
    axes = [*source.partial, *itertools.chain(*source.dims, *target.dims)]
    marks = sorted({axis.stride for axis in axes} | {axis.stride * axis.size for axis in axes})
    if any(high % low for low, high in itertools.pairwise(marks)):
        if policy == "least":
            return None
        whole = source.with_dims(((),) * len(source.dims))
        return (
            *_Walk(source, whole, None, policy).run(),
            *_Walk(whole, target, None, policy).run(),
        )
    moves = _Walk(source, target, marks, policy).run()
    return moves if policy != "least" or _frugal(moves) else None


def _frugal(moves: tuple[Move, ...]) -> bool:
    """Whether, reductions aside, no rank receives an element that it drops or passes on."""
    kinds = [move.kind for move in moves if move.kind not in ("all_reduce", "reduce_scatter")]
    rest = list(itertools.dropwhile("slice".__eq__, kinds))
    return rest == ["all_to_all"] or all(kind == "all_gather" for kind in rest)


class _Walk:
    """Steps from one layout to another over a common refinement of their axes.

    Moves that shrink shards go first: slice, reduce_scatter, all_reduce, all_to_all, all_gather.
    """

    def __init__(
        self, source: Layout, target: Layout, marks: list[int] | None, policy: Policy
    ) -> None:
        self.source, self.target, self.marks, self.policy = source, target, marks, policy
        self.start = [self.refine(axes) for axes in source.dims]
        self.goal = [self.refine(axes) for axes in target.dims]
        self.dims = list(self.start)
        self.partial = self.refine(source.partial)
        self.moves: list[Move] = []

    def refine(self, axes: Axes) -> Axes:
        if self.marks is None or not axes:
            return axes
        atoms = []
        for size, stride in axes:
            inside = [mark for mark in self.marks if stride <= mark <= stride * size]
            atoms += [Axis(high // low, low) for low, high in itertools.pairwise(inside)][::-1]
        return tuple(atoms)

    def run(self) -> tuple[Move, ...]:
        while self.partial or self.dims != self.goal:
            if not (self.shrink() or self.reduce() or self.permute()):
                self.gather()
        return tuple(self.moves)

    def emit(self, kind: str, axes: Axes, joined: int = -1, divided: int = -1) -> bool:
        if joined >= 0:
            self.dims[joined] = self.dims[joined][: -len(axes)]
        if divided >= 0:
            self.dims[divided] += axes
        self.partial = tuple([axis for axis in self.partial if axis not in axes])
        dims = [
            self.target.dims[d] if now == self.goal[d]
            else self.source.dims[d] if now == self.start[d]
            else now
            for d, now in enumerate(self.dims)
        ]  # fmt: skip
        before = self.moves[-1].target if self.moves else self.source
        after = before.with_dims(tuple(dims), self.partial)
        self.moves.append(Move(kind, before, after, axes, joined, divided))
        return True

    def wanted(self, dim: int) -> Axes:
        """The axes that a dimension can take next; none while it has some to give up."""
        now, goal = self.dims[dim], self.goal[dim]
        return goal[len(now) :] if goal[: len(now)] == now else ()

    def surplus(self, dim: int) -> Axes:
        now, goal = self.dims[dim], self.goal[dim]
        kept = 0
        while kept < min(len(now), len(goal)) and now[kept] == goal[kept]:
            kept += 1
        return now[kept:]

    def shrink(self) -> bool:
        busy = {*self.partial, *itertools.chain(*self.dims)}
        for dim in range(len(self.dims)):
            if free := tuple(itertools.takewhile(lambda a: a not in busy, self.wanted(dim))):
                return self.emit("slice", free, divided=dim)
        return False

    def reduce(self) -> bool:
        if not self.partial:
            return False
        for dim in range(len(self.dims)):
            if axes := tuple(itertools.takewhile(self.partial.__contains__, self.wanted(dim))):
                return self.emit("reduce_scatter", axes, divided=dim)
        return self.emit("all_reduce", self.partial)

    def permute(self) -> bool:
        if self.policy == "gather":
            return False
        for giver, taker in itertools.permutations(range(len(self.dims)), 2):
            surplus, wanted = self.surplus(giver), self.wanted(taker)
            for count in range(min(len(surplus), len(wanted)), 0, -1):
                if surplus[-count:] == wanted[:count]:
                    return self.emit("all_to_all", wanted[:count], giver, taker)
        return False

    def gather(self) -> None:
        dim = next(dim for dim in range(len(self.dims)) if self.surplus(dim))
        self.emit("all_gather", self.surplus(dim), joined=dim)
