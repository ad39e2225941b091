"""How fast this machine can multiply matrices and move memory, and what that allows a workload."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas
from threadpoolctl import threadpool_info

from bench.measure import seconds
from simparallel import Plan
from simparallel.host import threads
from simparallel.planner.lower import lower
from simparallel.planner.program import Compute, Transfer

# A shared machine can be at half its speed for seconds on end, so each rate is sought this long.
_PROBING = 15.0


class Machine(NamedTuple):
    """The rates of all cores together, per second. `bytes` counts both reads and writes."""

    cores: int
    blas: str
    flops: float
    bytes: float


def machine() -> Machine:
    cores = threads.count()

    def best(action: Any, operands: list[Any]) -> float:
        with ThreadPoolExecutor(cores) as pool, threads.single_threaded_blas:
            times: list[float] = []
            while sum(times) < _PROBING:
                times.append(seconds(lambda: list(pool.map(action, operands))))
            return min(times)

    size, length = 1024, 1 << 25
    squares = [np.ones((2, size, size), np.float32) for _ in range(cores)]
    flops = cores * 2 * size**3 / best(lambda x: np.matmul(x[0], x[0], out=x[1]), squares)
    lines = [np.ones((2, length), np.float32) for _ in range(cores)]
    moved = cores * 8 * length / best(lambda x: np.negative(x[0], out=x[1]), lines)
    blas.get_blas_funcs("gemm")  # so that SciPy's library is listed
    kinds = {
        f"{x['internal_api']} {x.get('architecture', '')}".strip()
        for x in threadpool_info()
        if x["user_api"] == "blas"
    }
    return Machine(cores, ", ".join(sorted(kinds)), flops, moved)


def demands(plan: Plan) -> tuple[float, float]:
    """The flops of a step's products, and the bytes that its other instructions read and write.

    A product's result counts too if it is a partial sum, because every rank must write its own.
    """
    flops = moved = 0.0
    for step in lower(plan.partition).instructions:
        if isinstance(step, Compute) and step.node.kind.startswith(("MatMul", "Conv2D")):
            rule = step.node.rule
            sized = rule.outputs[0] if "Input" not in step.node.kind else rule.inputs[0]
            terms = rule.terms if "Input" not in step.node.kind else _filter_terms(step)
            flops += 2 * terms * math.prod(rule.sizes[letter] for letter in sized)
            moved += sum(slot.distinct_bytes for slot in step.writes if slot.layout.partial)
        elif isinstance(step, Transfer) or (isinstance(step, Compute) and not step.node.op.view):
            moved += sum(slot.distinct_bytes for slot in (*step.reads, *step.writes))
    return flops, moved


def _filter_terms(step: Compute) -> int:
    """The products per element of dy in an input gradient: as many as in the convolution."""
    return math.prod(step.reads[1].shape[1:])
