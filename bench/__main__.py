"""Run each workload in simparallel and in its peers, back to back, and print the ratios.

Every run has a process of its own, and its result is compared with float64. The exit
status is 1 if a result is wrong or a run fails, and 2 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from bench import limits, problems, with_simparallel
from bench.measure import CONTESTANTS, Measurement

OURS = "simparallel"
WORKLOADS = ("fresh", *problems.STEADY)
# DTensor splits a convolution by batch only. On 4096 ranks JAX fails and DTensor needs over 16 GB.
_ABSENT = {"halo": {"DTensor"}, "ranks4096": {"JAX", "DTensor", "PyTorch"}}
_SPEEDUPS = {
    "fresh": {"JAX": 100.0},
    "reshape": {"JAX": 1.0},
    "layernorm": {"JAX": 3.0},
    "halo": {"JAX": 1.3},
    "resnet50": {"JAX": 2.5, "DTensor": 1.5},
    "ranks512": {"JAX": 4.0},
}
_MOST_BYTES = {"resnet50": 5e9, "ranks4096": 4e9}
_MOST_GROWTH = 10.0

Medians = Mapping[tuple[str, str], Measurement]


def _run(workload: str, contestant: str, expected: Path) -> str:
    command = [sys.executable, "-m", "bench.measure", workload, contestant, str(expected)]
    root = Path(__file__).parent.parent
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{contestant} failed on {workload}:\n{done.stderr[-2000:]}")
    return done.stdout


def _measure(
    workloads: list[str], contestants: list[str], rounds: int, console: Console
) -> tuple[Medians, bool]:
    """The medians, and whether every run finished with the right result."""
    runs, sound = defaultdict(list), True
    for workload in workloads:
        entrants = [name for name in contestants if name not in _ABSENT.get(workload, ())]
        with tempfile.TemporaryDirectory() as folder:
            expected = Path(folder, "expected.npz")
            if workload != "fresh":
                _run(workload, "reference", expected)
            for contestant in entrants * rounds:
                try:
                    printed = _run(workload, contestant, expected)
                except RuntimeError as error:
                    console.print(str(error), markup=False)
                    sound = False
                    continue
                found = Measurement(*json.loads(printed.splitlines()[-1]))
                runs[workload, contestant].append(found)
                sound &= found.verified
                verdict = f"error {found.error:.1e}" + ("" if found.verified else " WRONG")
                console.print(f"{workload:10} {contestant:12} {_cell(found):20} {verdict}")
    medians = {
        key: Measurement(
            statistics.median(run.seconds for run in found),
            max(run.peak_bytes for run in found),
            max(run.error for run in found),
            all(run.verified for run in found),
        )
        for key, found in runs.items()
    }
    return medians, sound


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _cell(found: Measurement | None) -> str:
    return f"{_time(found.seconds)}, {found.peak_bytes / 1e9:.1f} GB" if found else "-"


def _targets(workload: str, medians: Medians) -> Iterator[tuple[str, bool]]:
    ours = medians[workload, OURS]
    for peer, wanted in _SPEEDUPS.get(workload, {}).items():
        if other := medians.get((workload, peer)):
            ratio = other.seconds / ours.seconds
            yield f"{ratio:.3g}x {peer} (target {wanted:g}x)", ratio >= wanted
    if workload == "ranks4096" and (fewer := medians.get(("ranks512", OURS))):
        growth = ours.seconds / fewer.seconds
        yield f"{growth:.3g}x the time of 512 (at most {_MOST_GROWTH:g}x)", growth <= _MOST_GROWTH
    if most := _MOST_BYTES.get(workload):
        yield f"{ours.peak_bytes / 1e9:.1f} GB (under {most / 1e9:g})", ours.peak_bytes < most


def _limits(workloads: list[str], medians: Medians, console: Console) -> None:
    host = limits.machine()
    console.print(
        f"{host.cores} cores, {host.blas}: {host.flops / 1e9:.0f} GFLOP/s in sgemm, "
        f"{host.bytes / 1e9:.0f} GB/s through memory"
    )
    table = Table("Workload", "Products", "Other traffic", "Measured / sum", box=box.MARKDOWN)
    for workload in workloads:
        if workload != "fresh":
            flops, moved = limits.demands(with_simparallel.plan(problems.STEADY[workload]()))
            multiplying, moving = flops / host.flops, moved / host.bytes
            table.add_row(
                workload,
                f"{flops / 1e9:.3g} GFLOP, {_time(multiplying)}",
                f"{moved / 1e9:.3g} GB, {_time(moving)}",
                f"{medians[workload, OURS].seconds / (multiplying + moving):.2f}",
            )
    console.print(table)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    peers = [name for name in CONTESTANTS if name != OURS]
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contestant")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    workloads, contestants = arguments.workloads or list(WORKLOADS), [OURS, *arguments.peers]
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    medians, sound = _measure(workloads, contestants, arguments.rounds, console)
    workloads = [workload for workload in workloads if (workload, OURS) in medians]
    table, met = Table("Workload", *contestants, "Result", box=box.MARKDOWN), True
    for workload in workloads:
        targets = list(_targets(workload, medians))
        met &= all(reached for _, reached in targets)
        verdicts = "; ".join(text if reached else f"{text} MISSED" for text, reached in targets)
        table.add_row(workload, *[_cell(medians.get((workload, x))) for x in contestants], verdicts)
    console.print(table)
    _limits(workloads, medians, console)
    return 1 if not sound else 0 if met else 2


if __name__ == "__main__":
    sys.exit(main())
