"""Run an unmodified MindSpore script, and check everything that it compiles or trains."""

from __future__ import annotations

import argparse

from rich.console import Console

from simparallel.cli._script import run_script
from simparallel.errors import Mismatch
from simparallel.testing.watch import Record, Watch


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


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

    with Watch(show) as watch:
        status = run_script(arguments.script, arguments.arguments)
    summary = watch.summary()
    if summary["verdict"] == "mismatch":  # which the script has swallowed
        raise Mismatch(summary["message"])
    if not watch.records and not status:
        console.print(
            "simparallel: the script compiled and trained nothing, so nothing was checked."
        )
    return status
