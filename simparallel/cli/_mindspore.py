"""Runs a MindSpore script, and checks everything that it compiles or trains."""

from __future__ import annotations

import argparse
import secrets
from functools import partial
from typing import Any

from rich.console import Console

from simparallel.bus import processes
from simparallel.cli._script import run_script
from simparallel.errors import Inconclusive, Mismatch, TooLarge
from simparallel.frontend import context
from simparallel.frontend.initializer import set_seed
from simparallel.host.text import printable
from simparallel.planner.settings import BUSES
from simparallel.ranks.forked.script import Script
from simparallel.testing.watch import Record, Watch


def configure(parser: Any) -> None:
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
    words = _passed_on(script, arguments)
    if arguments.bus == "mpi":
        world = processes.world()
        console.quiet = world.index > 0
        set_seed(world.gather(secrets.randbits(32))[0])  # every process must draw the same values
    imposed = context._imposing(bus=arguments.bus, strategies=arguments.strategies)
    with imposed, Watch(partial(_show, console)) as watch:
        try:
            status = run_script(script.name, words)
        except TooLarge as error:
            raise Inconclusive(f"The script could not run to its end. {error}") from None
    summary = watch.summary()
    if summary["verdict"] == "mismatch":  # which the script has swallowed
        raise Mismatch(summary["message"])
    if status == 0 and (doubt := _doubt(watch)):
        raise Inconclusive(doubt)
    return status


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
    if record["verdict"] == "checked":
        console.print(
            f"simparallel: checked on {record['devices']} ranks, {record['collectives']} "
            f"collectives a step, worst error {record['worst_error']:.1e}",
            style="green",
        )
        for hazard in record["hazards"]:
            text = f"  hazard: {hazard['operator'] or hazard['kind']}: {hazard['message']}"
            console.print(printable(text), style="yellow")
    elif record["verdict"] in ("planned", "none"):
        console.print(printable(f"simparallel: not checked. {record['message']}"), style="yellow")
