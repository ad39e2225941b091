"""Runs a MindSpore script, and checks everything that it compiles or trains."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

from rich.console import Console

from simparallel import compat, driver
from simparallel.bus import processes
from simparallel.cli import _launching, _scouting
from simparallel.cli._script import EXPLAINED, add_release, name_release, run_script
from simparallel.compat.releases import DEFAULT
from simparallel.errors import (
    CollectiveError,
    Inconclusive,
    Mismatch,
    RankError,
    TooLarge,
    Unsupported,
)
from simparallel.frontend import context, launch, launched
from simparallel.frontend.initializer import set_seed
from simparallel.host.text import printable
from simparallel.planner.settings import BUSES
from simparallel.ranks.forked import child, link
from simparallel.ranks.forked.frames import user_sites
from simparallel.ranks.forked.host import TIME_LIMIT, Host
from simparallel.ranks.forked.script import Script
from simparallel.ranks.posts import show_sites
from simparallel.testing.watch import Record, Watch
from simparallel.tracing.tensor import Tensor

# The devices of one server.
_SERVER = 8


def configure(parser: Any) -> None:
    add_release(parser)
    parser.add_argument(
        "--bus",
        choices=BUSES,
        help="mpi spreads the ranks over the processes that mpiexec started",
    )
    parser.add_argument(
        "--strategies", metavar="FILE", help="apply the strategies in this JSON file, by name"
    )


def _passed_on(script: Script, arguments: argparse.Namespace) -> list[str]:
    """The script's own arguments. Those above may stand among them, up to a --."""
    words = list(script.arguments)
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(prog="simparallel run", allow_abbrev=False, add_help=False)
    configure(parser)
    _, unknown = parser.parse_known_args(words[:end], arguments)
    return [*arguments.passed_on, *unknown, *words[end + 1 :]]


def run(script: Script, arguments: argparse.Namespace, console: Console) -> int:
    script = dataclasses.replace(script, arguments=_passed_on(script, arguments))
    try:
        return _run(script, arguments, console)
    except (Mismatch, Inconclusive) as verdict:
        label = f"[MindSpore {arguments.mindspore or DEFAULT}]"
        if "mindspore" in _scouting.words_in(script) and label not in str(verdict):
            verdict.args = (f"{verdict} {label}",)
        raise


def _run(script: Script, arguments: argparse.Namespace, console: Console) -> int:
    if script.is_module:
        raise Unsupported("-m is not supported for a MindSpore script. Give its file.")
    world, words = _launching.world(arguments), _scouting.words_in(script)
    ranks = world.size if world else None
    limit = TIME_LIMIT if arguments.timeout is None else arguments.timeout
    if not 0 < limit < math.inf:
        raise ValueError(f"--timeout must be more than 0 and finite, not {limit:g}.")
    release = arguments.mindspore or DEFAULT
    apart = _scouting.tells_ranks_apart(words) and arguments.bus != "mpi"
    if apart and ranks is None and "device_num" in words:
        ranks = _scouting.device_num(script, release, limit)
        ranks = None if ranks == 1 else ranks
    try:
        with context._imposing(bus=arguments.bus, strategies=arguments.strategies):
            if ranks and ranks > 1 and apart:
                status, watch = 0, _on_ranks(script, ranks, release, limit, console)
            else:
                with nullcontext() if arguments.timeout is None else _Limit(limit):
                    status, watch = _once(script, ranks, arguments, console)
    except TooLarge as error:
        raise Inconclusive(f"The script could not run to its end. {error}") from None
    summary = watch.summary()
    if summary["verdict"] == "mismatch":  # which the script has swallowed
        raise Mismatch(summary["message"])
    if arguments.check == "collectives" and launch.BY_HAND in watch.unchecked:
        watch.unchecked.remove(launch.BY_HAND)
        console.print("simparallel: the ranks' hand-written collectives agree", style="green")
    if status == 0 and (doubt := _doubt(watch)):
        raise Inconclusive(doubt)
    return status


class _Limit(driver.Watcher):
    """Stops a script that runs once, if it goes so many seconds without a step."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __enter__(self) -> None:
        self._handler = signal.signal(signal.SIGALRM, self._stop)
        driver.watchers.append(self)
        self.stepped()

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._handler)
        driver.watchers.remove(self)

    def stepped(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._seconds, self._seconds)

    def _stop(self, _: int, frame: FrameType | None) -> None:
        raise CollectiveError(
            f"The script reached the time limit{show_sites(user_sites(frame))}: "
            f"{self._seconds:g} s without a step. If that is honest work, raise --timeout."
        )


@contextmanager
def _as_rank(ranks: int, rank: int) -> Iterator[None]:
    """The context and the environment that a launcher gives a process."""
    variables = dict.fromkeys(_scouting.SIZE_VARIABLES, str(ranks))
    variables |= dict.fromkeys(_scouting.RANK_VARIABLES, str(rank))
    variables["DEVICE_ID"] = str(rank % _SERVER)
    before = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        with context._launched(ranks, rank):
            yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _once(
    script: Script, ranks: int | None, arguments: argparse.Namespace, console: Console
) -> tuple[int, Watch]:
    if arguments.bus == "mpi":
        world = processes.world()
        console.quiet = world.index > 0
        set_seed(world.gather(secrets.randbits(32))[0])  # every process must draw the same values
    with _as_rank(ranks, 0) if ranks else nullcontext(), Watch(partial(_show, console)) as watch:
        return run_script(script.name, script.arguments, arguments.mindspore), watch


def _on_ranks(script: Script, ranks: int, release: str, limit: float, console: Console) -> Watch:
    """Each job is checked by the first rank that has it."""

    def live(index: int) -> tuple[Watch, list[launched.Replica]]:
        assert link.current
        child.reseed(index)
        rank, found = launched.Rank(link.current), Watch()
        compat.install(release)
        with _as_rank(ranks, index), Watch(partial(_show_checked, console)) as watch:
            try:
                script.run()
            except SystemExit as stop:
                if stop.code:
                    raise
            except EXPLAINED as error:
                name_release(error)
                raise
        found.include(watch)
        return found, rank.replicas()

    Tensor([[1.0]]) @ Tensor([[1.0]]) + 1  # loads Numba once, and not in every rank
    try:
        results = Host(ranks, limit=limit, services={launched.CLAIMS: launched.Claims()}).run(live)
    except RankError as failure:
        if isinstance(failure.error, EXPLAINED):
            raise failure.error from None
        raise
    if None in results:
        raise Inconclusive(
            f"Rank {results.index(None)} ended its process, so its jobs are unknown."
        )
    launched.require_replicas([replicas for _, replicas in results])
    watch = Watch()
    for found, _ in results:
        watch.include(found)
    watch.unchecked = list(dict.fromkeys(watch.unchecked))
    return watch


def _show_checked(console: Console, record: Record) -> None:
    """What went unchecked is said once, at the end."""
    if record["verdict"] == "checked":
        _show(console, record)


def _doubt(watch: Watch) -> str:
    """Why a script that ended well has not passed, if it has not."""
    refusals = [x["message"] for x in watch.records if x["verdict"] == "refused"]
    swallowed = [f"The script went on after this error: {x}" for x in refusals + watch.errors]
    if reasons := swallowed + watch.unchecked:
        more = f" ({len(reasons) - 1} more went unchecked.)" if len(reasons) > 1 else ""
        return f"A job was not checked. {printable(reasons[0])}{more}"
    if not watch.records:
        return "The script compiled, trained and called no sharded cell, so nothing was checked."
    return ""


def _show(console: Console, record: Record) -> None:
    release = f" [MindSpore {record['mindspore']}]" if "mindspore" in record else ""
    if record["verdict"] == "checked":
        console.print(
            f"simparallel: checked on {record['devices']} ranks, {record['collectives']} "
            f"collectives a step, worst error {record['worst_error']:.1e}{release}",
            style="green",
        )
        for hazard in record["hazards"]:
            text = f"  hazard: {hazard['operator'] or hazard['kind']}: {hazard['message']}"
            console.print(printable(text), style="yellow")
    elif record["verdict"] in ("planned", "none"):
        text = f"simparallel: not checked. {record['message']}{release}"
        console.print(printable(text), style="yellow")
