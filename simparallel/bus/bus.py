"""What a collective is, what a bus must do, and what it records."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from simparallel.host.buffers import Buffers
from simparallel.host.types import Array, Shape
from simparallel.layout import Move, Route, routes
from simparallel.layout.layout import Groups
from simparallel.layout.redistribute import EXCHANGES

# One read-only, C-contiguous array per rank; None where the rank holds nothing, or is hosted
# by another process. Ranks may share one object. It is a list, or a Stack.
Shards = Sequence[Any]

KINDS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "neighbor_exchange",
    "send_recv",
)


@dataclass(frozen=True, slots=True)
class Event:
    """One collective in a trace.

    `groups` are the ranks that take part together; for an exchange, (sender, receiver) pairs.
    `bytes` is what all ranks receive in total. `operator` is the path of the operator that
    caused it, and `phase` is "forward", "backward" or "update".
    """

    kind: str
    phase: str
    groups: Groups
    bytes: int
    operator: str


# The path of the operator that needs a collective, and its phase.
Cause = tuple[str, str]


@dataclass(slots=True)
class Collective:
    """A collective as data.

    Shards are concatenated along `joined`, and cut at `bounds` along `divided`. A broadcast
    sends from each group's first rank. An exchange follows `routes`.
    """

    kind: str
    groups: Groups
    reduction: str = "sum"
    joined: int = -1
    divided: int = -1
    bounds: Sequence[int] = ()
    routes: tuple[Route, ...] = ()

    @staticmethod
    def of(move: Move, shape: Shape) -> Collective:
        """The collective that performs a move on a tensor of this global shape."""
        if move.kind in EXCHANGES:
            plan = routes(shape, move.source, move.target)
            pairs = [
                (piece.sender, route.receiver)
                for route in plan
                for piece in route.pieces
                if piece.sender != route.receiver
            ]
            return Collective(move.kind, tuple(pairs), routes=plan)
        bounds = move.bounds(shape) if move.divided >= 0 else ()
        groups = move.source.groups(move.axes)
        return Collective(
            move.kind, groups, move.source.reduction, move.joined, move.divided, bounds
        )

    def event(self, size: int, cause: Cause) -> Event:
        """Its record, given the bytes that all ranks receive."""
        operator, phase = cause
        return Event(self.kind, phase, self.groups, size, operator)


# Where set, it performs collectives in place of `Bus.carry`. This is how faults are injected.
interceptor: ContextVar[Any] = ContextVar("interceptor", default=None)


class Bus(ABC):
    """Carries collectives between `devices` ranks, of which this process hosts `hosted`."""

    # How many of the bus's processes share this machine's memory.
    neighbours = 1

    def __init__(self, devices: int, hosted: range) -> None:
        self.devices = devices
        self.hosted = hosted
        # Whether other processes host some of the ranks.
        self.spread = len(hosted) < devices
        self.buffers = Buffers()
        self.trace: list[Event] = []

    def begin_step(self) -> None:
        self.trace = []

    def together(self) -> AbstractContextManager[None]:
        """A block that raises in every process if it raises in any."""
        return nullcontext()

    def require_same(self, name: str, array: Array) -> None:  # noqa: B027
        """Raise unless every process has loaded the same global array."""

    def everywhere(self, shards: Shards) -> Shards:
        """Every rank's shard, in every process. This is no part of a step, and is not recorded."""
        return shards

    def run(self, collective: Collective, shards: Shards, cause: Cause) -> Shards:
        """Perform a collective and record it. A slice, or an exchange with no pairs, is local."""
        if other := interceptor.get():
            result, size = other(self, collective, shards, cause)
        else:
            result, size = self.carry(collective, shards)
        if collective.kind != "slice" and collective.groups:
            self.trace.append(collective.event(size, cause))
        return result

    @abstractmethod
    def carry(self, collective: Collective, shards: Shards) -> tuple[Shards, int]:
        """The new shards, and the bytes that all ranks received."""
