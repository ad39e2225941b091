"""`simparallel demo torch`: checks a small torchrun script, and then a faulty form of it."""

from __future__ import annotations

import argparse
from pathlib import Path

from rich.console import Console

from simparallel.cli import run as command
from simparallel.errors import Mismatch

_SCRIPT = Path(__file__).with_name("_demos") / "torch" / "train.py"
_STEPS = 3


def run(steps: int | None, console: Console) -> int:
    parser = argparse.ArgumentParser()
    command.configure(parser)
    options = ["--ranks", "4", "--steps", str(_STEPS if steps is None else steps)]
    console.print(f"The script is {_SCRIPT}.", style="dim")
    console.print(f"$ simparallel run {' '.join(options)} train.py", style="bold")
    command.run(parser.parse_args([*options, str(_SCRIPT)]), console)
    console.print(f"\n$ simparallel run {' '.join(options)} train.py --fault", style="bold")
    try:
        command.run(parser.parse_args([*options, str(_SCRIPT), "--fault"]), console)
    except Mismatch as error:
        console.print(f"Mismatch: {error}", style="red")
        return 0
    raise Mismatch("The demo's fault was not found.")
