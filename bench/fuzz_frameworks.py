"""The rate of `simparallel fuzz --against`: python -m bench.fuzz_frameworks dtensor|jax [CASES]

A whole campaign is timed on 2 jobs, with its start, confirmations and shrinking. For JAX the first
cases' sharded programs are then only lowered and compiled, with JAX's defaults, for comparison.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing.forkserver
import resource
import time

from simparallel.cli import main as simparallel
from simparallel.frameworks.campaign import numbered
from simparallel.frameworks.drawing import DEVICES, Invalid, Scope
from simparallel.frameworks.framework import Crashed
from simparallel.frameworks.isolation import Isolated

CASES = {"dtensor": 20_000, "jax": 2_000}
JOBS, COMPILED = 2, 100


def processor_seconds() -> float:
    """Of this process and all that it started. Those count only once they have been waited for."""
    multiprocessing.forkserver._forkserver._stop()
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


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
    parser.add_argument("cases", type=int, nargs="?")
    arguments, passed_on = parser.parse_known_args()
    cases = arguments.cases or CASES[arguments.against]
    command = ["fuzz", "--against", arguments.against, "--cases", str(cases), "--keep-going"]
    start, used = time.perf_counter(), processor_seconds()
    with contextlib.redirect_stdout(io.StringIO()) as report:
        status = simparallel([*command, "--jobs", str(JOBS), *passed_on])
    wall, used = time.perf_counter() - start, processor_seconds() - used
    if status not in (0, 1):
        raise SystemExit(status)
    print(report.getvalue().splitlines()[-1])
    print(f"{cases / wall:.1f} cases a second, and {cases / used:.1f} a processor second")
    if arguments.against == "jax":
        print(f"The compiler alone: {compiler_rate():.1f} programs a processor second")


if __name__ == "__main__":
    main()
