"""Run an unmodified MindSpore script, and check everything that it compiles or trains.

Other arguments, and all after --, are passed on to the script.
"""

from __future__ import annotations

import argparse
import secrets

from rich.console import Console

from simparallel.bus import processes
from simparallel.cli._script import run_script
from simparallel.errors import Mismatch
from simparallel.frontend import context
from simparallel.frontend.initializer import set_seed
from simparallel.planner.settings import BUSES
from simparallel.testing.watch import Record, Watch


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT.py")
    parser.add_argument(
        "--bus",
        choices=BUSES,
        help="mpi spreads the ranks over the processes that mpiexec started",
    )
    parser.add_argument(
        "--strategies", metavar="FILE", help="apply the strategies in this JSON file, by name"
    )
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace, console: Console) -> int:
    def show(record: Record) -> None:
        if record["verdict"] == "checked":
            console.print(
                f"simparallel: checked on {record['devices']} ranks, {record['collectives']} "
                f"collectives a step, worst error {record['worst_error']:.1e}",
                style="green",
            )
            for hazard in record["hazards"]:
                console.print(
                    f"  hazard: {hazard['operator'] or hazard['kind']}: {hazard['message']}",
                    style="yellow",
                )
        elif record["verdict"] in ("planned", "none"):
            console.print(f"simparallel: not checked. {record['message']}", style="yellow")

    if arguments.bus == "mpi":
        world = processes.world()
        console.quiet = world.index > 0
        set_seed(world.gather(secrets.randbits(32))[0])  # every process must draw the same values
    imposed = context._imposing(bus=arguments.bus, strategies=arguments.strategies)
    with imposed, Watch(show) as watch:
        status = run_script(arguments.script, arguments.passed_on)
    summary = watch.summary()
    if summary["verdict"] == "mismatch":  # which the script has swallowed
        raise Mismatch(summary["message"])
    if not watch.records and not status:
        console.print(
            "simparallel: the script compiled and trained nothing, so nothing was checked."
        )
    return status
