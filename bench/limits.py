"""How fast this machine can multiply matrices and move memory, and what that allows a workload."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.measure import seconds
from simparallel import Plan
from simparallel.host import threads
from simparallel.host.buffers import aligned, frozen
from simparallel.kernels.jit import ALONE
from simparallel.kernels.products import panels
from simparallel.planner.lower import lower
from simparallel.planner.program import Compute, Transfer

# A shared machine can be at half its speed for seconds on end, so the rates are sought this long.
_PROBING = 20.0
_SIDE, _LENGTH = 960, 1 << 25
_PRODUCTS = ("MatMul", "BatchMatMul", "Conv2D")


class Machine(NamedTuple):
    """The rates of all cores together, per second. `bytes` counts both reads and writes."""

    cores: int
    flops: dict[str, float]
    bytes: float


class Demands(NamedTuple):
    """The flops of a step's products, and two counts of its traffic in bytes.

    `least` is what is left if all element-wise work is fused into its neighbours: the inputs and
    the state are read, the state is written, collectives move their data, and each product of the
    forward pass is kept for the backward pass. `unfused` is what every instruction but a product
    reads and writes. Both count a partial sum, because every rank must write its own.
    """

    flops: float
    least: float
    unfused: float

    def seconds(self, host: Machine) -> tuple[float, float]:
        """The limit, in which products at the best library's rate overlap the least traffic, and
        the unfused limit, in which products at NumPy's rate and all other traffic take turns.
        """
        return (
            max(self.flops / max(host.flops.values()), self.least / host.bytes),
            self.flops / host.flops["NumPy"] + self.unfused / host.bytes,
        )


def machine() -> Machine:
    cores = threads.count()
    probes = [_probes() for _ in range(cores)]
    times: dict[str, list[float]] = {name: [] for name in probes[0]}
    # MKL keeps a count for each thread. Otherwise every probe would spread over all the cores.
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))
    with pool, threads.single_threaded_blas:

        def on_every_core(name: str) -> None:
            list(pool.map(lambda probe: probe[name](), probes))

        while sum(map(sum, times.values())) < _PROBING:
            for name, found in times.items():
                found.append(seconds(on_every_core, name))
    moved = cores * 8 * _LENGTH / min(times.pop("memory"))
    return Machine(cores, {x: cores * 2 * _SIDE**3 / min(times[x]) for x in times}, moved)


def _probes() -> dict[str, Callable[[], Any]]:
    """One core's work: a product in each library, and a pass through memory."""
    factor, out = aligned((2, _SIDE, _SIDE), np.dtype(np.float32))
    factor[...] = np.random.default_rng(0).random(factor.shape)
    tensor, result = torch.tensor(factor), torch.tensor(out)
    stack, line = frozen(factor[None]), np.ones((2, _LENGTH), np.float32)
    return {
        "NumPy": lambda: np.matmul(factor, factor, out=out),
        "PyTorch": lambda: torch.mm(tensor, tensor, out=result),
        "simparallel": lambda: panels.matmul_in_turn(ALONE, stack, stack, out[None], False, False),
        "memory": lambda: np.negative(line[0], out=line[1]),
    }


def demands(plan: Plan) -> Demands:
    program = lower(plan.partition)
    steps = [step for step in program.instructions if isinstance(step, Compute | Transfer)]
    written = {slot for step in steps for slot in step.writes}
    given = {slot for step in steps for slot in step.reads} - written
    flops = unfused = 0.0
    least = float(sum(slot.distinct_bytes for slot in given | set(program.results)))
    for step in steps:
        touched = sum(slot.distinct_bytes for slot in (*step.reads, *step.writes))
        if isinstance(step, Transfer):
            least, unfused = least + touched, unfused + touched
        elif step.node.kind.startswith(_PRODUCTS):
            flops += _flops(step)
            (result,) = step.writes
            if result.layout.partial:
                least, unfused = least + result.distinct_bytes, unfused + result.distinct_bytes
            elif not step.node.adjoint:
                least += 2 * result.distinct_bytes
        elif not step.node.op.view:
            unfused += touched
    return Demands(flops, least, unfused)


def _flops(step: Compute) -> float:
    rule = step.node.rule
    if "Input" in step.node.kind:  # each element of dy meets as many weights as in the convolution
        terms, sized = math.prod(step.reads[1].shape[1:]), rule.inputs[0]
    else:
        terms, sized = rule.terms, rule.outputs[0]
    return 2 * terms * math.prod(rule.sizes[letter] for letter in sized)
