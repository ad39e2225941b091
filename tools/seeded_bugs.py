"""Measures the power of the generated tests: plants each bug in a copy, and fuzzes until it shows.

    python tools/seeded_bugs.py [--cases 500] [--seed 0] [NAME ...]

The campaign is that of `simparallel fuzz`, with all operators, and knows nothing of the bug. The
exit status is 1 if a bug survives.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bug_list import BUGS, Bug
from numba.core import errors as numba_errors

PACKAGE = Path(__file__).resolve().parents[1] / "simparallel"
_FUZZ = """
import json, sys
from simparallel.testing.campaign import Campaign
tally = Campaign(int(sys.argv[1])).run(range(int(sys.argv[2])), stop_early=True)
print(json.dumps([tally.cases, *[failure.error for failure in tally.failures]]))
"""
# A bug that fails in one of these ways no longer fits the code around it.
_NEVER_RAN = {"NameError", "UnboundLocalError", "ImportError", *numba_errors.__all__}


class Catch(NamedTuple):
    """The number of cases that ran, and the error that stopped them, if one did."""

    cases: int
    error: str = ""


def planted(bug: Bug, package: Path = PACKAGE) -> str:
    """The source of the bug's module, with the bug in it."""
    source = (package / bug.path).read_text()
    if (count := source.count(bug.right)) != 1:
        raise ValueError(f"{bug.name}: {bug.right!r} occurs {count} times in {bug.path}, not once.")
    changed = source.replace(bug.right, bug.wrong)
    compile(changed, bug.path, "exec")
    return changed


def fuzz(root: Path, seed: int, cases: int) -> Catch:
    """Run a campaign on the package in `root`."""
    paths = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", _FUZZ, str(seed), str(cases)]
    done = subprocess.run(
        command, cwd=root, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"The campaign itself died ({done.returncode}):\n{done.stderr[-2000:]}")
    return Catch(*json.loads(done.stdout.splitlines()[-1]))


def hunt(bug: Bug, clean: Path, seed: int, cases: int) -> Catch:
    """Copies keep their times, so only the kernels of the changed module are compiled again."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(clean / PACKAGE.name, Path(folder, PACKAGE.name)))
        (package / bug.path).write_text(planted(bug, package))
        catch = fuzz(Path(folder), seed, cases)
    if catch.error in _NEVER_RAN:
        raise ValueError(f"{bug.name} cannot run ({catch.error}), so catching it shows nothing.")
    return catch


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these bugs or areas")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    wanted, run = set(arguments.names), (arguments.seed, arguments.cases)
    if unknown := wanted - {*BUGS, *(bug.name for bugs in BUGS.values() for bug in bugs)}:
        parser.error(f"there is no bug or area named {', '.join(sorted(unknown))}")
    results: dict[str, list[Catch]] = {}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(PACKAGE, Path(folder, PACKAGE.name))
        if (baseline := fuzz(Path(folder), *run)).error:
            sys.exit(f"Without any bug, case {baseline.cases} fails with {baseline.error}.")
        for area, bugs in BUGS.items():
            for bug in bugs:
                if not wanted or wanted & {area, bug.name}:
                    catch = hunt(bug, Path(folder), *run)
                    results.setdefault(area, []).append(catch)
                    fate = f"{catch.error} in case" if catch.error else "SURVIVED cases:"
                    print(f"{area:15} {bug.name:40} {fate} {catch.cases}", flush=True)
    results["all"] = [catch for catches in results.values() for catch in catches]
    print("\n| Area | Bugs | Caught | As a Mismatch | Median cases | Most cases |\n|" + "---|" * 6)
    for area, catches in results.items():
        counts, errors = [x.cases for x in catches], [x.error for x in catches if x.error]
        row = len(catches), len(errors), errors.count("Mismatch"), statistics.median_low(counts)
        print(f"| {area} | {' | '.join(map(str, row))} | {max(counts)} |")
    return 0 if all(catch.error for catch in results["all"]) else 1


if __name__ == "__main__":
    sys.exit(main())
