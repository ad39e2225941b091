"""Runs a program on the ranks of a world, and says how it went."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from simparallel.errors import (
    CollectiveError,
    Inconclusive,
    Mismatch,
    RankError,
    TooLarge,
    Unsupported,
)
from simparallel.ranks.forked.host import TIME_LIMIT, Host
from simparallel.ranks.forked.log import Log
from simparallel.torch import keys, rank, stepping
from simparallel.torch.world import World


@dataclass(frozen=True)
class Launch:
    """`limit` is the seconds that a rank may run without a call. The run stops after `steps`.

    With `torchrun` the ranks get its environment, and with `reseeded` their own random numbers.
    """

    world: World
    limit: float = TIME_LIMIT
    steps: int | None = None
    muted: frozenset[int] = frozenset()
    torchrun: bool = True
    reseeded: bool = True

    def __post_init__(self) -> None:
        if not self.limit > 0:
            raise ValueError(f"The timeout must be a positive number of seconds, not {self.limit}.")

    def enter(self, world: World, number: int, follower: stepping.Follower | None = None) -> None:
        """Make this process rank `number` of `world`."""
        if self.torchrun:
            os.environ.update(world.environment(number))
        rank.enter(world)
        if self.reseeded:
            rank.reseed(number)
        stepping.install(self.steps, follower)


@dataclass
class Outcome:
    """`error` is what ended the run early. `findings` are those of the twin, if there was one."""

    log: Log
    results: list[Any] = field(default_factory=list)
    error: Exception | None = None
    findings: Any = None
    # Whether the program made CUDA streams of its own.
    streams: bool = False
    # Whether this is a script's one run, which might have spawned ranks.
    launcher: bool = False


ENDINGS = (CollectiveError, Mismatch, Inconclusive, TooLarge, Unsupported, ValueError)


def run_ranks(program: Callable[[int], Any], launch: Launch) -> Outcome:
    """Run `program(rank)` on each rank, and check its communication."""

    def live(number: int) -> Any:
        launch.enter(launch.world, number)
        return rank.run(program, number)

    services = {keys.SERVICE: keys.Stores()}
    host = Host(launch.world.size, limit=launch.limit, services=services, muted=launch.muted)
    return conclude(host, live)


def conclude(
    host: Host, live: Callable[[int], Any], review: Callable[[], None] = lambda: None
) -> Outcome:
    """Run a host whose ranks end in `rank.run`. `review` may still find fault afterwards."""
    try:
        endings = [x or rank.Ending(None, streams=False) for x in host.run(live)]
        review()
    except ENDINGS as error:
        refused = isinstance(error, RankError) and isinstance(error.error, Unsupported | TooLarge)
        return Outcome(host.log, error=error.error if refused else error)  # type: ignore[union-attr, arg-type]
    results = [ending.result for ending in endings]
    return Outcome(host.log, results, streams=any(ending.streams for ending in endings))
