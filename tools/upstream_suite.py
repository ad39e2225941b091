"""Run MindSpore's parallel tests, unmodified, on simparallel, and tabulate the verdicts.

A run goes on from the results already stored. With everything stored, it only prints the table.
"""

from __future__ import annotations

import argparse
import ast
import fnmatch
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import upstream_recorder as recorder
import upstream_tally as tally

TOOLS = Path(__file__).resolve().parent
SUITE = Path("tests/ut/python/parallel")
# Files to a process: each process loads Numba and the kernels anew, but frees its memory.
BATCH = 25


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path, help=f"a checkout of MindSpore, or its folder {SUITE}")
    add("files", nargs="*", default=["*"], help="patterns such as 'test_gather*' (default: all)")
    add("--results", type=Path, required=True, help="the folder in which results are kept")
    add("--mindspore", choices=tally.LABELS, default="2", help="2 for v2.6.0, 1.7 for v1.7.0")
    add("--plan-only", action="store_true", help="execute nothing: a quick survey")
    add("--rerun", choices=("all", "uncounted", "unchecked"), help="forget these results first")
    add("--memory-gb", type=float, default=3, help="larger jobs are only planned (default: 3)")
    add("--cpu-seconds", type=float, default=600, help="a longer test fails (default: 600)")
    add("--names", action="store_true", help="name the tests that do not count")
    add("--no-run", action="store_true", help="only tabulate what is stored")
    add("--commit", help="stored with each result (default: from git describe)")
    options = parser.parse_intermixed_args(arguments)
    folders = (options.checkout / SUITE, options.checkout)
    options.suite = next((x for x in folders if any(x.glob("test_*.py"))), None)
    if options.suite is None:
        parser.error(f"there are no tests in {folders[0]} or {folders[1]}")
    names = sorted(path.name for path in options.suite.glob("test_*.py"))
    chosen = set()
    for pattern in options.files:
        found = fnmatch.filter(names, f"{pattern.removesuffix('.py')}.py")
        if not found:
            parser.error(f"no file in {options.suite} matches {pattern!r}")
        chosen.update(found)
    options.files, options.results = sorted(chosen), options.results.resolve()
    return options


def tests_in(path: Path) -> list[str]:
    """The ids of the tests that a file defines, found without importing it."""
    body = ast.parse(path.read_bytes()).body
    scopes = [("", body)]
    scopes += [(f"{x.name}::", x.body) for x in body if isinstance(x, ast.ClassDef)]
    return [
        f"{path.name}::{prefix}{x.name}"
        for prefix, statements in scopes
        for x in statements
        if isinstance(x, ast.FunctionDef)
        and x.name.startswith("test")
        and prefix.startswith("Test") == bool(prefix)
    ]


def gather(options: argparse.Namespace) -> dict[str, tally.Record]:
    """One record for each test. Those of a file that cannot be imported all get its error."""
    stored = recorder.load(options.results)
    records: dict[str, tally.Record] = {}
    for name in options.files:
        absent = stored.get(name, {"outcome": recorder.NOT_RUN, "error": "Not run."})
        found = {test: x for test, x in stored.items() if test.startswith(f"{name}::")}
        plain = {test.partition("[")[0] for test in found}
        missing = [test for test in tests_in(options.suite / name) if test not in plain]
        missing += [test for test, x in found.items() if x["outcome"] == recorder.NOT_RUN]
        records |= found | {test: absent | {"id": test} for test in missing}
    return records


def forget(options: argparse.Namespace, labels: list[tally.Label]) -> None:
    def stale(record: tally.Record) -> bool:
        counts, group = tally.judge(record, labels)
        replan = options.rerun == "unchecked" and group == "planned"
        return options.rerun == "all" or not counts or replan

    stored = recorder.load(options.results)
    chosen = [x for test, x in stored.items() if test.partition("::")[0] in options.files]
    recorder.forget(options.results, [record["id"] for record in chosen if stale(record)])


def waiting(options: argparse.Namespace) -> list[str]:
    return [test for test, x in gather(options).items() if x["outcome"] == recorder.NOT_RUN]


def pending(options: argparse.Namespace) -> list[str]:
    return sorted({test.partition("::")[0] for test in waiting(options)})


def run(options: argparse.Namespace, root: Path) -> None:
    """Run from a copy, which keeps the checkout clean and the rest of its test tree out."""
    shutil.copytree(options.suite, root / SUITE, ignore=shutil.ignore_patterns("__pycache__"))
    for package in SUITE.parents[:-1]:
        (root / package / "__init__.py").touch()
    (root / "pytest.ini").touch()
    paths = (root, root / SUITE.parent, TOOLS, TOOLS.parent, os.environ.get("PYTHONPATH", root))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "SIMPARALLEL_MEMORY_GB": str(options.memory_gb),
    }
    command = [
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "-W", "ignore"),
        *("-p", "simparallel.testing.plugin", "-p", "upstream_stand_ins"),
        *("-p", "upstream_recorder", "-p", "no:cacheprovider", "--continue-on-collection-errors"),
        *("--simparallel", f"--simparallel-plan={'all' if options.plan_only else 'oversized'}"),
        f"--mindspore={options.mindspore}",
        f"--results={options.results}",
        f"--commit={options.commit or describe_commit()}",
        f"--cpu-seconds={options.cpu_seconds}",
    ]
    log = options.results / "pytest.log"
    while files := pending(options):
        print(f"{len(files)} files to go, from {files[0]}", file=sys.stderr)
        before = recorder.load(options.results)
        with log.open("a") as output:
            batch = [str(SUITE / name) for name in files[:BATCH]]
            done = subprocess.run(
                command + batch, cwd=root, env=environment, stdout=output, stderr=output
            )
        if recorder.load(options.results) != before:
            continue
        if done.returncode != pytest.ExitCode.NO_TESTS_COLLECTED:
            raise SystemExit(f"pytest ran no test of {files[0]}. See {log}.")
        for test in waiting(options):
            if test.partition("::")[0] in files[:BATCH]:
                error = "pytest does not collect it."
                recorder.store(options.results, {"id": test, "outcome": "failed", "error": error})


def describe_commit() -> str:
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=TOOLS, capture_output=True, text=True).stdout.strip()


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 1 if any test ends in a mismatch."""
    options = parse(arguments)
    labels = [x for path in tally.LABELS[options.mindspore] for x in tally.read_labels(path)]
    options.results.mkdir(parents=True, exist_ok=True)
    if options.rerun:
        forget(options, labels)
    if not options.no_run and pending(options):
        with tempfile.TemporaryDirectory() as root:
            run(options, Path(root))
    records = gather(options)
    print(*tally.tabulate(records, labels, options.names), sep="\n")
    return int(any(record.get("verdict") == "mismatch" for record in records.values()))


if __name__ == "__main__":
    sys.exit(main())
