"""Measures the power of the generated tests: plants each bug in a copy, and fuzzes until it shows.

    python tools/seeded_bugs.py [--blind | --earlier] [--cases 500] [--seed 0] [NAME ...]

The campaign is that of `simparallel fuzz`, with all operators, and knows nothing of the bug. The
bugs are those of bug_list.py, or with an option of blind_bugs.py or earlier_bugs.py. In those two,
one that no comparison can see goes to the test suite instead, as does one that survives. The exit
status is 1 if a bug is left uncaught.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import blind_bugs
import earlier_bugs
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

# For each folder of the package, the folders of tests that bear on it.
_TESTS = {
    "bus": ("bus",),
    "frontend": ("frontend", "compat"),
    "kernels": ("operators", "kernels"),
    "layout": ("layout",),
    "operators": ("operators",),
    "planner": ("planner",),
    "tracing": ("tracing", "frontend", "foreign"),
}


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


def first_failing_test(bug: Bug, clean: Path) -> str:
    """The first test to fail with the bug, if one does, in the folders that bear on it."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(clean / PACKAGE.name, Path(folder, PACKAGE.name)))
        (package / bug.path).write_text(planted(bug, package))
        for name in ("tests", "docs"):
            shutil.copytree(PACKAGE.parent / name, Path(folder, name))
        shutil.copy(PACKAGE.parent / "setup.cfg", folder)
        tests = [f"tests/{name}" for name in _TESTS[Path(bug.path).parts[0]]]
        failed = _failure(Path(folder), tests)
        shutil.copy2(clean / PACKAGE.name / bug.path, package / bug.path)
        if failed and _failure(Path(folder), [failed]):
            raise RuntimeError(f"{failed} fails without any bug too.")
    return failed


def _failure(root: Path, tests: list[str]) -> str:
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-rf", *tests]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if done.returncode == 0:
        return ""
    found = re.search(r"^FAILED (.+?)( - .*)?$", done.stdout, re.MULTILINE)
    if not found:
        raise RuntimeError(f"The tests could not run:\n{(done.stdout + done.stderr)[-2000:]}")
    return found[1]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these bugs or areas")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    sets = parser.add_mutually_exclusive_group()
    for flag, module in (("--blind", blind_bugs), ("--earlier", earlier_bugs)):
        about = f"the bugs of {module.__name__}.py"
        sets.add_argument(flag, dest="classed", action="store_const", const=module, help=about)
    arguments = parser.parse_args(argv)
    wanted, run = set(arguments.names), (arguments.seed, arguments.cases)
    classed = arguments.classed
    fuzzed = _by_area(classed.SHARDED if classed else BUGS)
    tested = _by_area(classed.SHARED) if classed else []
    if unknown := wanted - {name for area, bug in fuzzed + tested for name in (area, bug.name)}:
        parser.error(f"there is no bug or area named {', '.join(sorted(unknown))}")
    results: dict[str, list[Catch]] = {}
    left = 0
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(PACKAGE, Path(folder, PACKAGE.name))
        if (baseline := fuzz(Path(folder), *run)).error:
            sys.exit(f"Without any bug, case {baseline.cases} fails with {baseline.error}.")
        for area, bug in fuzzed + tested:
            if wanted and not wanted & {area, bug.name}:
                continue
            caught = ""
            if (area, bug) in fuzzed:
                catch = hunt(bug, Path(folder), *run)
                results.setdefault(area, []).append(catch)
                caught = catch.error
                fate = f"{caught} in case" if caught else "SURVIVED cases:"
                print(f"{area:15} {bug.name:52} {fate} {catch.cases}", flush=True)
            if classed and not caught:
                caught = first_failing_test(bug, Path(folder))
                print(f"{area:15} {bug.name:52} {caught or 'SURVIVED the tests'}", flush=True)
            left += not caught
    if results:
        _print_table(results)
    return 1 if left else 0


def _by_area(listed: dict[str, list[Bug]]) -> list[tuple[str, Bug]]:
    return [(area, bug) for area, bugs in listed.items() for bug in bugs]


def _print_table(results: dict[str, list[Catch]]) -> None:
    everything = [catch for catches in results.values() for catch in catches]
    print("\n| Area | Bugs | Caught | As a Mismatch | Median cases | Most cases |\n|" + "---|" * 6)
    for area, catches in (results | {"all": everything}).items():
        counts, errors = [x.cases for x in catches], [x.error for x in catches if x.error]
        row = len(catches), len(errors), errors.count("Mismatch"), statistics.median_low(counts)
        print(f"| {area} | {' | '.join(map(str, row))} | {max(counts)} |")


if __name__ == "__main__":
    sys.exit(main())
