"""Run each workload in simparallel, its peers and an earlier commit, in turn, and print the ratios.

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
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from bench import baseline, commands, limits, problems, targets, with_simparallel
from bench.commands import COMMANDS
from bench.measure import CONTESTANTS, FRESH_SECONDS, Measurement
from bench.targets import BASELINE, OURS, Medians

WORKLOADS = ("fresh", *problems.STEADY, *COMMANDS)
PEERS = [name for name in CONTESTANTS if name != OURS]
# DTensor splits a convolution by batch only. On 4096 ranks JAX fails and DTensor needs over 16 GB.
_ABSENT = {"halo": ["DTensor"], "ranks4096": PEERS} | dict.fromkeys(COMMANDS, PEERS)

# Each contestant's folder, from which it imports the package.
Roots = Mapping[str, Path]


def _step(workload: str, contestant: str, root: Path, expected: Path) -> str:
    name = OURS if contestant == BASELINE else contestant
    command = [sys.executable, "-m", "bench.measure", workload, name, str(expected)]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{contestant} failed on {workload}:\n{done.stderr[-2000:]}")
    return done.stdout


def _prepared(workload: str, roots: Roots, folder: Path) -> Callable[[str], Measurement]:
    """What measures one run of a contestant."""
    if command := COMMANDS.get(workload):
        for root in roots.values() if command.rehearsal else ():
            commands.timed(command.rehearsal, root)
        return lambda name: commands.timed(command.words, roots[name], cold=command.cold)
    expected = folder / "expected.npz"
    if workload != "fresh":
        _step(workload, "reference", baseline.ROOT, expected)

    def once(name: str) -> Measurement:
        printed = _step(workload, name, roots[name], expected)
        return Measurement(*json.loads(printed.splitlines()[-1]))

    def repeated(name: str) -> Measurement:
        """Our fresh cases take a tenth of a second, which would sample one mood of the machine."""
        end, runs = time.monotonic() + FRESH_SECONDS, []
        while time.monotonic() < end:
            runs.append(once(name))
        return _median(runs)

    return repeated if workload == "fresh" else once


def _median(runs: list[Measurement]) -> Measurement:
    return Measurement(
        statistics.median(run.seconds for run in runs),
        max(run.peak_bytes for run in runs),
        max(run.error for run in runs),
        all(run.verified for run in runs),
    )


def _measure(
    workloads: list[str], roots: Roots, rounds: int, folder: Path, console: Console
) -> tuple[Medians, bool]:
    """The medians, and whether every run finished with the right result."""
    runs, sound = defaultdict(list), True
    for workload in workloads:
        entrants = {x: root for x, root in roots.items() if x not in _ABSENT.get(workload, ())}
        measured = _prepared(workload, entrants, folder)
        for contestant in [*entrants] * rounds:
            try:
                found = measured(contestant)
            except RuntimeError as error:
                console.print(str(error), markup=False)
                sound = False
                continue
            runs[workload, contestant].append(found)
            sound &= found.verified
            console.print(
                f"{workload:14} {contestant:12} {_cell(found):20} error {found.error:.1e}"
            )
    return {key: _median(found) for key, found in runs.items()}, sound


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _cell(found: Measurement | None) -> str:
    if not found:
        return "-"
    text = f"{_time(found.seconds)}, {found.peak_bytes / 1e9:.1f} GB"
    return text if found.verified else f"{text} WRONG"


def _ratios(workloads: list[str], roots: Roots, medians: Medians, console: Console) -> bool:
    table, met = Table("Workload", *roots, "Result", box=box.MARKDOWN), True
    for workload in workloads:
        judged = list(targets.judged(workload, medians))
        met &= all(reached for _, reached in judged)
        verdicts = "; ".join(text if reached else f"{text} MISSED" for text, reached in judged)
        table.add_row(workload, *[_cell(medians.get((workload, x))) for x in roots], verdicts)
    console.print(table)
    return met


def _limits(workloads: list[str], medians: Medians, console: Console) -> bool:
    host, met = limits.machine(), True
    rates = ", ".join(f"{name} {flops / 1e9:.0f}" for name, flops in host.flops.items())
    console.print(f"{host.cores} cores. GFLOP/s: {rates}. Memory: {host.bytes / 1e9:.0f} GB/s")
    columns = "GFLOP", "Least GB", "Over the limit", "Unfused GB", "Over the unfused limit"
    table = Table("Workload", *columns, box=box.MARKDOWN)
    for workload in workloads:
        demands = limits.demands(with_simparallel.plan(problems.STEADY[workload]()))
        over, unfused = (medians[workload, OURS].seconds / x for x in demands.seconds(host))
        reached = workload not in targets.LIMITED or unfused <= targets.MOST_OVER_LIMIT
        met &= reached
        flops, least, moved = (f"{amount / 1e9:.3g}" for amount in demands)
        verdict = f"{unfused:.2f}" + ("" if reached else " MISSED")
        table.add_row(workload, flops, least, f"{over:.2f}", moved, verdict)
    console.print(table)
    return met


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    add("--peers", nargs="*", choices=[*PEERS, BASELINE], default=[*PEERS, BASELINE])
    add("--baseline", default=targets.BASELINE_COMMIT, help="its commit (default: %(default)s)")
    add("--rounds", type=int, default=3, help="runs of each contestant")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    return arguments


def main() -> int:
    arguments = _arguments()
    workloads = arguments.workloads or list(WORKLOADS)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    roots = dict.fromkeys([OURS, *arguments.peers], baseline.byte_compiled(baseline.ROOT))
    with tempfile.TemporaryDirectory() as folder:
        if BASELINE in roots:
            roots[BASELINE] = baseline.unpacked(arguments.baseline, Path(folder))
        medians, sound = _measure(workloads, roots, arguments.rounds, Path(folder), console)
    workloads = [workload for workload in workloads if (workload, OURS) in medians]
    met = _ratios(workloads, roots, medians, console)
    if steady := [workload for workload in workloads if workload in problems.STEADY]:
        met &= _limits(steady, medians, console)
    return 1 if not sound else 0 if met else 2


if __name__ == "__main__":
    sys.exit(main())
