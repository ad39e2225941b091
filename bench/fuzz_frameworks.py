"""The rate of `simparallel fuzz --against`: python -m bench.fuzz_frameworks dtensor|jax [FLAGS]

The command is timed on Linux from its start to its exit, with --keep-going and any other of its
flags, such as --json FILE. For JAX the first cases' sharded programs are then only lowered and
compiled, with JAX's defaults, for comparison.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import subprocess
import sys
import time

from simparallel.frameworks.campaign import numbered
from simparallel.frameworks.drawing import DEVICES, Invalid, Scope
from simparallel.frameworks.framework import Crashed
from simparallel.frameworks.isolation import Isolated

CASES = {"dtensor": 20_000, "jax": 2_000}
COMPILED = 100
PR_SET_CHILD_SUBREAPER = 36


def timed(command: list[str]) -> tuple[str, float, float]:
    """Its output, its seconds, and the processor seconds of all that it started."""
    # The fork server outlives the command for a moment. It counts only if it is waited for here.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    start = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    wall = time.perf_counter() - start
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    used = os.times()
    return output, wall, used.children_user + used.children_system


def compile_seconds(index: int) -> float:
    from simparallel.frameworks.jax.runner import lowered

    case = numbered(Scope("jax"), 0, index)
    start = time.process_time()
    with contextlib.suppress(Exception):  # a refusal
        lowered(case).compile()
    return time.process_time() - start


def compiler_rate() -> float:
    seconds = []
    worker = Isolated("simparallel.frameworks.jax.runner:prepare", max(DEVICES))
    with contextlib.closing(worker):
        for index in range(COMPILED):
            with contextlib.suppress(Crashed, Invalid):
                seconds.append(worker.call("bench.fuzz_frameworks:compile_seconds", index))
    return len(seconds) / sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=CASES)
    parser.add_argument("--cases", type=int)
    arguments, passed_on = parser.parse_known_args()
    cases = CASES[arguments.against] if arguments.cases is None else arguments.cases
    flags = ["--against", arguments.against, "--cases", str(cases), "--keep-going", *passed_on]
    output, wall, used = timed([sys.executable, "-m", "simparallel", "fuzz", *flags])
    summary = output.rstrip().rpartition("\n")[2]
    if not summary.startswith(f"{cases} cases on "):
        raise SystemExit("The campaign did not run to its end.")
    print(summary)
    print(f"{wall:.0f} s on {len(os.sched_getaffinity(0))} cores")
    print(f"{cases / wall:.1f} cases a second, and {cases / used:.1f} a processor second")
    if arguments.against == "jax":
        print(f"The compiler alone: {compiler_rate():.1f} programs a processor second")


if __name__ == "__main__":
    main()
