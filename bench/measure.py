"""Times one contestant on one workload, in a process of its own, and verifies its result.

    python -m bench.measure WORKLOAD CONTESTANT EXPECTED.npz

The contestant "reference" writes the expected state, from unsharded PyTorch in float64.
"""

from __future__ import annotations

import importlib
import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bench import problems
from bench.problems import Problem, Trainer, distance, updated

CONTESTANTS = {
    "simparallel": "bench.with_simparallel.Simulated",
    "JAX": "bench.with_jax.Jitted",
    "DTensor": "bench.with_torch.Distributed",
    "PyTorch": "bench.with_torch.Unsharded",
}
# However slow a contestant is, its median is of at least so many steps and so many seconds.
_LEAST_STEPS, _LEAST_SECONDS = 3, 3.0
# A peer begins no fresh case after so many seconds.
_FRESH_CASES, FRESH_SECONDS = 40, 10.0


class Measurement(NamedTuple):
    """The median seconds, the process's peak memory, and the error against float64."""

    seconds: float
    peak_bytes: int
    error: float
    verified: bool


def peak_bytes() -> int:
    """This process's largest resident set."""
    return resident_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def resident_bytes(maxrss: int) -> int:
    return maxrss if sys.platform == "darwin" else maxrss * 1024


def seconds(action: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def _steady(make: Callable[[Problem], Trainer], problem: Problem, expected: str) -> Measurement:
    trainer = make(problem)
    trainer.step()
    # The states wait on disk, so that they do not count as the contestant's memory.
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        np.savez(first, **trainer.state())  # type: ignore[arg-type]
        times = [seconds(trainer.step)]
        np.savez(second, **trainer.state())  # type: ignore[arg-type]
        while len(times) < _LEAST_STEPS or sum(times) < _LEAST_SECONDS:
            times.append(seconds(trainer.step))
        peak = peak_bytes()
        first.seek(0)
        second.seek(0)
        before, after = np.load(first), np.load(second)
        error = distance(before if problem.steps == 1 else after, np.load(expected))
        verified = error < problem.allowed and updated(problem.weights, before, after)
    return Measurement(statistics.median(times), peak, error, verified)


def _fresh(make: Callable[[Problem], Trainer], contestant: str) -> Measurement:
    """A peer's time includes the comparison with NumPy, as that of sp.check includes its own."""
    errors, times = [], list[float]()

    def compared(problem: Problem) -> None:
        trainer = make(problem)
        trainer.step()
        errors.append(distance(trainer.state(), problems.fresh_by_hand(problem)))

    cases = list(itertools.islice(problems.fresh(), 1 + _FRESH_CASES))
    if contestant == "simparallel":
        from bench.with_simparallel import check

        verdicts = []
        times = [seconds(lambda case: verdicts.append(bool(check(case))), case) for case in cases]
        errors.append(0.0 if all(verdicts) else np.inf)
        for case in cases:
            compared(case)
    else:
        while len(times) < len(cases) and sum(times[1:]) < FRESH_SECONDS:
            times.append(seconds(compared, cases[len(times)]))
    median = statistics.median(times[1:])
    return Measurement(median, peak_bytes(), max(errors), max(errors) < cases[0].allowed)


def _write_reference(workload: str, path: str) -> None:
    import torch

    from bench.with_torch import Unsharded

    problem = problems.STEADY[workload]()
    trainer = Unsharded(problem, torch.float64)
    for _ in range(problem.steps):
        trainer.step()
    np.savez(path, **trainer.state())  # type: ignore[arg-type]


def main(workload: str, contestant: str, expected: str) -> None:
    if contestant == "reference":
        _write_reference(workload, expected)
        return
    module, _, name = CONTESTANTS[contestant].rpartition(".")
    make = getattr(importlib.import_module(module), name)
    if workload == "fresh":
        print(json.dumps(_fresh(make, contestant)))
    else:
        print(json.dumps(_steady(make, problems.STEADY[workload](), expected)))


if __name__ == "__main__":
    main(*sys.argv[1:])
