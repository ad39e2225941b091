"""Runs a script as torchrun would, or once if it starts its own ranks."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from simparallel.errors import RankError, Unsupported
from simparallel.ranks.forked import messages, packing
from simparallel.ranks.forked.host import Host
from simparallel.ranks.forked.script import Script
from simparallel.torch import flights, keys, rank, spawning
from simparallel.torch.launch import Launch, Outcome, conclude, run_ranks
from simparallel.torch.spawning import Spawned
from simparallel.torch.world import World

# The GPUs that a script sees if nothing says how many ranks it is to have.
DEVICES = 4
_LAUNCHER = re.compile("RANK|WORLD_SIZE")


class Runner(Protocol):
    """Runs `program(rank)` on the ranks. `alone` is the same program for a world of one."""

    def __call__(
        self, program: Callable[[int], Any], alone: Callable[[int], Any], launch: Launch
    ) -> Outcome: ...


def without_twin(program: Callable[[int], Any], alone: object, launch: Launch) -> Outcome:
    return run_ranks(program, launch)


class _SpawnsItselfError(Exception):
    """The script starts its own ranks, and so has to run once."""


def run_on_ranks(script: Script, launch: Launch, runner: Runner) -> list[Outcome]:
    def program(_: int) -> None:
        spawning.install(_start_again)
        script.run()

    outcome = runner(program, alone(script), launch)
    if isinstance(outcome.error, RankError) and isinstance(outcome.error.error, _SpawnsItselfError):
        return run_once(script, launch, runner)
    return [outcome]


def alone(script: Script) -> Callable[[int], None]:
    """A script as the only rank, however it starts its ranks."""

    def program(_: int) -> None:
        spawning.install(Spawned.run_alone)
        script.run()

    return program


def _start_again(spawned: Spawned) -> NoReturn:
    if dist.is_initialized():
        raise Unsupported("A rank that spawns processes of its own is not supported.")
    flights.link().leave(messages.Failed("spawns.", packing.pack(_SpawnsItselfError())))


def run_once(script: Script, launch: Launch, runner: Runner) -> list[Outcome]:
    """The outcome of each `spawn` that the script calls, and its own if it fails."""
    outcomes: list[Outcome] = []

    def start(spawned: Spawned) -> None:
        world = World(spawned.count)
        own = replace(launch, world=world, torchrun=False, reseeded=spawned.fresh)
        outcomes.append(runner(spawned.run, spawned.run_alone, own))
        if outcomes[-1].error:  # which the script must not catch
            ending = rank.Ending(outcomes, streams=False)
            flights.link().leave(messages.Returned(packing.pack(ending)))

    def program(_: int) -> None:
        spawning.install(start)
        script.run()

    def live(number: int) -> rank.Ending:
        rank.enter(World(launch.world.size))
        rank.reseed(number)
        return rank.run(program, number)._replace(result=outcomes)

    launcher = conclude(Host(1, limit=math.inf, services={keys.SERVICE: keys.Stores()}), live)
    launcher.launcher = True
    if isinstance(launcher.error, RankError) and _LAUNCHER.search(str(launcher.error.error)):
        launcher.error = ValueError(
            "The script wants torchrun's environment. Say how many ranks it has with --ranks."
        )
    return [launcher] if launcher.error or not launcher.results[0] else launcher.results[0]
