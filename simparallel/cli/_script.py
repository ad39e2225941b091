"""Runs a user's MindSpore script as `__main__`, with the alias."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from simparallel import compat, errors
from simparallel.compat.releases import DEFAULT, RELEASES
from simparallel.host.text import printable_lines
from simparallel.tracing import release as following

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
EXPLAINED = (
    errors.StrategyError,
    errors.Mismatch,
    errors.Inconclusive,
    errors.Unsupported,
    errors.TooLarge,
    errors.CollectiveError,
)


def add_release(parser: Any) -> None:
    parser.add_argument(
        "--mindspore",
        choices=tuple(RELEASES),
        help=f"the release whose rules and numbers `mindspore` follows (default: {DEFAULT})",
    )


def name_release(error: BaseException) -> None:
    """Say in a refusal or a mismatch whose rules and numbers were followed."""
    if following.current.name and isinstance(error, errors.StrategyError | errors.Mismatch):
        error.args = (f"{error} [MindSpore {following.current.name}]",)


def run_script(script: str, arguments: Sequence[str], release: str | None) -> int:
    """The script's exit status. Its own exceptions are shown with its own frames only."""
    path = Path(script)
    if not path.is_file():
        raise FileNotFoundError(f"There is no script at {script}.")
    before = sys.argv, list(sys.path)
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    compat.install(release or DEFAULT)
    leave, os._exit = os._exit, partial(_exit, os._exit, os.getpid())
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except EXPLAINED as error:
        name_release(error)
        raise
    except Exception as error:
        shown = traceback.TracebackException.from_exception(error)
        shown.stack[:] = [
            f
            for f in shown.stack
            if not f.filename.startswith(_PACKAGE) and "runpy" not in f.filename
        ]
        print(printable_lines("".join(shown.format())), end="", file=sys.stderr)
        return 2
    finally:
        os._exit = leave
        compat.uninstall()
        sys.argv, sys.path[:] = before
    return 0


def _exit(leave: Callable[[int], NoReturn], process: int, status: int) -> NoReturn:
    """`os._exit` would end the command before its verdict. A script's own children may use it."""
    if os.getpid() != process:
        leave(status)
    raise SystemExit(status)
