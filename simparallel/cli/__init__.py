"""The `simparallel` command. Each public module here is one subcommand.

It has a docstring, `configure(parser)`, and `run(arguments, console)`, which returns the status.
"""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from rich.console import Console

from simparallel import __version__
from simparallel.bus import processes
from simparallel.errors import (
    CollectiveError,
    Inconclusive,
    Mismatch,
    StrategyError,
    TooLarge,
    Unsupported,
)
from simparallel.host.text import printable_lines

FAILED, MISTAKE, INCONCLUSIVE, INTERRUPTED = 1, 2, 3, 130
_STATUSES: dict[type[Exception], int] = {
    Mismatch: FAILED,
    CollectiveError: FAILED,
    Inconclusive: INCONCLUSIVE,
    StrategyError: MISTAKE,
    Unsupported: MISTAKE,
    TooLarge: MISTAKE,
    ValueError: MISTAKE,
    TypeError: MISTAKE,
    OSError: MISTAKE,
}


class _CompileNotice(logging.Handler):
    """Says once that kernels are being compiled."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console, self.said = console, False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.said:
            self.said = True
            self.console.print(
                "Compiling kernels. They are cached, so later runs start at once.", style="dim"
            )


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 on success, 1 for a fault, 2 for a mistake, 3 if unchecked, 130 on Ctrl-C."""
    status = _dispatch(_parse(list(sys.argv[1:] if argv is None else argv)))
    processes.leave(failed=status != 0)
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    """A command with the default `passed_on` gets there the words that are not its own."""
    parser = argparse.ArgumentParser(
        prog="simparallel", description="Run sharded training on one machine, and check it."
    )
    parser.add_argument("--version", action="version", version=f"simparallel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            summary = (module.__doc__ or "").splitlines()[0]
            command = commands.add_parser(
                found.name, help=summary, description=module.__doc__, allow_abbrev=False
            )
            module.configure(command)
            command.set_defaults(run=module.run)
    # argparse takes a value that starts with a dash for an option, unless it has a space.
    words = [f"{x} " if before == "--twin-args" else x for before, x in zip(["", *words], words)]
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end])
    if not hasattr(arguments, "passed_on"):
        return parser.parse_args(words)
    if hasattr(arguments, "rest"):  # all that follows the script, as it stands
        arguments.passed_on, arguments.rest = unknown, arguments.rest + words[end:]
    else:
        arguments.passed_on = unknown + words[end + 1 :]
    return arguments


def _dispatch(arguments: argparse.Namespace) -> int:

    console, errors = (
        Console(stderr=err, markup=False, highlight=False, emoji=False, soft_wrap=True)
        for err in (False, True)
    )
    log, notice = logging.getLogger("simparallel.kernels"), _CompileNotice(console)
    log.setLevel(logging.INFO)
    log.addHandler(notice)
    try:
        return int(arguments.run(arguments, console))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except tuple(_STATUSES) as error:
        errors.print(printable_lines(f"{type(error).__name__}: {error}"), style="red")
        return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    except KeyboardInterrupt:
        errors.print("Interrupted.")
        return INTERRUPTED
    finally:
        log.removeHandler(notice)
