"""Reruns the scripts of docs/framework-faults.md, and shows which faults are still there.

    python tools/framework_faults.py [PYTHON]

PYTHON is an interpreter with the releases of torch and JAX to try; by default this one. It needs
nothing of simparallel.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "docs" / "faults"
PACKAGES = {"dtensor": "torch", "jax": "jax"}
# How the scripts' last assertions word a difference. Any other error is the framework's own.
DIFFERENCES = ("are not close", "are not equal", "do not match", "Not equal to tolerance")
PATIENCE = 120


def run(python: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        [python, *arguments], capture_output=True, text=True, env=environment, timeout=PATIENCE
    )


def state(python: str, script: Path) -> str:
    try:
        done = run(python, str(script))
    except subprocess.TimeoutExpired:
        return "hangs"
    if done.returncode == 0:
        return "mended"
    if "AssertionError" in done.stderr and any(words in done.stderr for words in DIFFERENCES):
        return "still wrong"
    last = done.stderr.strip().splitlines()[-1:] or [f"status {done.returncode}"]
    return f"fails aloud: {last[0][:100]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default=sys.executable)
    python = parser.parse_args().python
    if not shutil.which(python):
        parser.error(f"There is no interpreter at {python}.")
    for framework, package in PACKAGES.items():
        version = run(python, "-c", f"import {package}; print({package}.__version__)")
        print(package, version.stdout.strip() or "is not installed")
        if version.returncode == 0:
            for script in sorted(SCRIPTS.glob(f"{framework}_*.py")):
                print(f"  {script.name:40}{state(python, script)}", flush=True)


if __name__ == "__main__":
    main()
