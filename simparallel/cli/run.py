"""Run an unmodified PyTorch or MindSpore script, and check it against the unsharded run.

The exit status is 0 only if all was checked, 1 for a fault and 3 if something went unchecked.
What follows the script is passed on to it.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from simparallel.cli import _launching, _mindspore
from simparallel.errors import Unsupported
from simparallel.host.files import write_atomically
from simparallel.host.text import printable
from simparallel.ranks.forked.script import Script
from simparallel.torch import declarations, verdict
from simparallel.torch.calling import import_torch

if TYPE_CHECKING:
    from simparallel.torch.scripts import Runner

_CHECKS = ("twin", "collectives")
_FOR_THE_TWIN = ("twin", "twin_args", "declare")
# The least seconds between two lines of progress.
_QUIET = 5.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT.py")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="its arguments")
    _launching.configure(parser)
    add = parser.add_argument_group("PyTorch (these go before the script)").add_argument
    add("--check", choices=_CHECKS, help="twin (the default) compares each step with one rank's")
    add("--twin-args", metavar="'ARGS'", help="the script's arguments on one rank")
    add("--twin", metavar="PLAIN.py", help="another script to be the unsharded run")
    add("--declare", metavar="FILE.py", help="declarations of what cannot be inferred")
    add("--json", metavar="FILE", help="write the verdict")
    _mindspore.configure(parser.add_argument_group("MindSpore"))
    parser.set_defaults(passed_on=[])


def run(arguments: argparse.Namespace, console: Console) -> int:
    script = Script(arguments.script, arguments.rest, arguments.module)
    if not _launching.is_torch(script, launched=_launching.world(arguments) is not None):
        _refuse(arguments, ("json", "steps", *_FOR_THE_TWIN), "for a MindSpore script")
        return _mindspore.run(script, arguments, console)
    _refuse(arguments, ("bus", "strategies"), "for a PyTorch script")
    if arguments.passed_on:
        raise ValueError(f"There is no option {arguments.passed_on[0]}. A script's go after it.")
    if arguments.json:
        _require_writable(arguments.json, [arguments.script, arguments.twin, arguments.declare])
    import_torch()
    declared = declarations.read(arguments.declare) if arguments.declare else ()
    outcomes = _launching.run_torch(script, arguments, _runner(arguments, declared))
    found = verdict.of_outcomes(outcomes, declared)
    if arguments.json:
        write_atomically(arguments.json, json.dumps(found.document(), indent=2).encode() + b"\n")
    if found.error is None:
        console.print(printable(f"simparallel: {found.message}"), style="green")
        for note in (*found.notes, *[f"with {name}" for name in found.declarations]):
            console.print(printable(f"  {note}"))
    for hazard in found.hazards.values():
        console.print(printable(f"  hazard: {hazard}"), style="yellow")
    if found.error:
        raise found.error
    return 0


def _refuse(arguments: argparse.Namespace, names: tuple[str, ...], when: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise Unsupported(f"--{name.replace('_', '-')} is not supported {when}.")


def _require_writable(name: str, inputs: list[str | None]) -> None:
    path = Path(name).resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"--json cannot write a file at {name}.")
    if path in [Path(other).resolve() for other in inputs if other]:
        raise ValueError(f"--json would overwrite {name}.")


def _runner(
    arguments: argparse.Namespace, declared: tuple[declarations.Declaration, ...]
) -> Runner:
    from simparallel.torch import scripts

    if arguments.check == "collectives":
        _refuse(arguments, _FOR_THE_TWIN, "with --check collectives, which has no twin")
        return scripts.without_twin
    from simparallel.torch.twin.checking import Check

    twin = None
    if arguments.twin or arguments.twin_args is not None:
        words = arguments.rest if arguments.twin_args is None else shlex.split(arguments.twin_args)
        other = Script(
            arguments.twin or arguments.script, words, arguments.module and not arguments.twin
        )
        other.path()
        twin = scripts.alone(other)
    return Check(twin, same_program=not arguments.twin, declarations=declared, progress=_Progress())


class _Progress:
    """Says on standard error which step has been checked: the first, then one now and then."""

    def __init__(self) -> None:
        self._next = 0.0

    def __call__(self, step: int) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _QUIET
            print(f"simparallel: step {step} agrees with the twin", file=sys.stderr, flush=True)
