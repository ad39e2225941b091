"""`simparallel explain` for a PyTorch script, which has no plan and so has to run."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rich.console import Console

from simparallel.cli import _launching
from simparallel.errors import CollectiveError, Unsupported
from simparallel.host.files import write_atomically
from simparallel.host.text import printable
from simparallel.ranks.forked.script import Script
from simparallel.report import calls
from simparallel.torch.calling import import_torch

_PLANNING = "mode rules search_mode memory_limit time_limit cluster strategies batch skip against"


def applies(arguments: argparse.Namespace) -> bool:
    if not Path(arguments.target).is_file():
        return False
    return _launching.is_torch(Script(arguments.target), launched=arguments.ranks is not None)


def _launch_options(arguments: argparse.Namespace) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="simparallel explain")
    _launching.configure(parser)
    given = {"--ranks": arguments.ranks or arguments.devices, "--steps": arguments.steps}
    return parser.parse_args([f"{flag}={value}" for flag, value in given.items() if value])


def run(arguments: argparse.Namespace, console: Console) -> int:
    for name in (*_PLANNING.split(), "save_strategies"):
        if getattr(arguments, name):
            raise Unsupported(f"--{name.replace('_', '-')} is not supported for a PyTorch script.")
    import_torch()
    from simparallel.torch.scripts import without_twin

    with redirect_stdout(sys.stderr):
        script = Script(arguments.target, arguments.passed_on)
        outcome = _launching.run_torch(script, _launch_options(arguments), without_twin)[-1]
    if outcome.error and not isinstance(outcome.error, CollectiveError):
        raise outcome.error
    if outcome.launcher and not outcome.error:
        raise ValueError("The script started no ranks. Say how many it has with --ranks.")
    facts = calls.document(outcome.log, outcome.log.ranks, str(outcome.error or ""))
    if arguments.html:
        write_atomically(arguments.html, calls.page(facts).encode())
    if arguments.json == "-":
        sys.stdout.write(calls.as_json(facts))
    else:
        if arguments.json:
            write_atomically(arguments.json, calls.as_json(facts).encode())
        for line in calls.lines(facts, None if arguments.all else arguments.top):
            console.print(printable(line))
    if outcome.error:
        raise outcome.error
    return 0
