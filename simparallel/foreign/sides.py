"""How one side of check_spmd runs: the reference on whole tensors, or a rank on its shards."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simparallel.dtypes import DType, wide
from simparallel.errors import Mismatch, Unsupported
from simparallel.foreign.gradients import refuse_torch_gradients
from simparallel.foreign.problem import Key, Problem, outputs_of, settled
from simparallel.foreign.steps import Steps
from simparallel.frontend.cell import Cell
from simparallel.graph import Graph
from simparallel.host.types import Array, Shape
from simparallel.judging.expectation import Disturb, kept, prepared, snapshot, undisturbed
from simparallel.layout import Layout
from simparallel.operators.custom import without_kernels
from simparallel.sharded.array import ShardedArray, shard
from simparallel.sharded.conversion import as_array
from simparallel.tracing.comm import Comm, evaluate_with
from simparallel.tracing.evaluate import KernelValues, Values
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer


class Reference(NamedTuple):
    """A run of the reference: its results, and what the ranks must know of them."""

    values: dict[Key, Array]
    # Each output's layout, and whether the outputs came in a container.
    layouts: dict[Any, Layout]
    several: bool
    # The random gradient of each output, by step and name.
    upstream: dict[tuple[int, Any], Array]
    # The parameter whose layout each piece of optimizer state has.
    follows: dict[str, str]
    # The dtypes that the inputs have, or that a reference on Tensors computes in.
    dtypes: set[DType]


class Deal(NamedTuple):
    """What the ranks get for one run: the operands by name, and the upstream gradients."""

    reference: Reference
    operands: dict[str, ShardedArray]
    upstream: dict[tuple[int, Any], ShardedArray]
    float64: bool


def run_reference(problem: Problem, disturb: Disturb = undisturbed, *, float64: bool) -> Reference:
    """The reference's run in float64, or else in float32 and its Tensors' own dtypes."""
    arrays = {x.name: prepared(x.array, disturb, float64=float64) for x in problem.operands}
    return _Unsharded(problem, disturb, float64=float64).run(arrays)


def run_reference_as_given(problem: Problem) -> Reference:
    """The reference's run in the dtypes that the inputs have."""
    arrays = {x.name: x.array.copy() for x in problem.operands}
    return _Unsharded(problem, undisturbed, float64=False).run(arrays)


def deal_out(problem: Problem, reference: Reference, *, float64: bool) -> Deal:
    operands, upstream = {}, {}
    for index, x in enumerate(problem.operands):
        array = wide(x.array) if float64 else x.array
        operands[x.name] = shard(array, x.layout, seed=problem.seed + index)
    for (step, name), array in reference.upstream.items():
        upstream[step, name] = shard(array, settled(reference.layouts[name]))
    return Deal(reference, operands, upstream, float64=float64)


def run_rank(problem: Problem, deal: Deal, comm: Comm) -> dict[Key, Any]:
    """One rank's results. It owns its inputs, and gets None for those that it does not hold."""
    arrays = {
        name: held.shard(comm.rank).copy() if comm.rank in held.layout.ranks else None
        for name, held in deal.operands.items()
    }
    side = _Rank(problem, deal, comm)
    if problem.traced:
        return Steps(problem, side, _function_of_tensors(problem, comm), arrays).run()
    outputs = side.outputs(problem.function(comm, *problem.bound(arrays)))
    # The next rank may fill the same buffers.
    return {Key(1, "output", name): snapshot(x, "An output") for name, x in outputs.items()}


def _function_of_tensors(problem: Problem, comm: Comm) -> Any:
    """What a rank calls on its inputs: the per-rank function with its comm, or its own Cell."""
    function = problem.function
    if not problem.cells:
        return partial(function, comm)
    if isinstance(function, Cell):
        return function
    cell = function() if isinstance(function, type) else function(comm)
    if not isinstance(cell, Cell):
        raise TypeError(f"The reference is a Cell, so a rank needs one, not {cell!r}.")
    return cell


class _Unsharded:
    """One run of the reference. It decides what the outputs are, and runs no kernel under test."""

    def __init__(self, problem: Problem, disturb: Disturb, *, float64: bool) -> None:
        self.problem, self.disturb, self.float64 = problem, disturb, float64
        self._layouts: dict[Any, Layout] = {}
        self._several = False
        self._upstream: dict[tuple[int, Any], Array] = {}
        self._graphs: list[Graph] = []

    def run(self, arrays: Mapping[str, Array]) -> Reference:
        problem = self.problem
        with without_kernels():
            if problem.traced:
                found = Steps(problem, self, problem.reference, arrays).run()
            else:
                outputs = self.outputs(problem.reference(*problem.bound(arrays)))
                found = {Key(1, "output", name): x for name, x in outputs.items()}
        follows, dtypes = {}, {x.dtype for x in problem.operands}
        for graph in self._graphs:
            dtypes.update(x.dtype for node in graph.nodes for x in node.outputs)
            for name, leaf in graph.state.items():
                if leaf.variable is not None and leaf.variable.follows is not None:
                    follows[name] = leaf.variable.follows.name
        values = {key: kept(x, f"The reference's {key.role}") for key, x in found.items()}
        return Reference(values, self._layouts, self._several, self._upstream, follows, dtypes)

    def begin(self, tracer: Tracer) -> Values:
        self._graphs.append(tracer.graph)
        return Values(tracer, wide=self.float64)

    def outputs(self, found: Any) -> dict[Any, Any]:
        refuse_torch_gradients(found, "The reference's output")
        outputs, self._several = outputs_of(found), isinstance(found, tuple | list | Mapping)
        for name, x in outputs.items():
            ndim = x.ndim if isinstance(x, Tensor) else as_array(x, "The reference's output").ndim
            self._layouts[name] = self.problem.out_layout(name, len(outputs), ndim)
        return outputs

    def upstream(self, step: int, name: Any, shape: Shape) -> Array:
        """A random gradient for an output."""
        layout = self._layouts[name]
        if layout.reduction not in ("sum", "mean"):
            raise Unsupported(f"The gradient of an output in layout {layout} is not supported.")
        layout.require_fit(shape, f"output {name!r}")
        rng = np.random.default_rng([self.problem.seed, step, list(self._layouts).index(name)])
        self._upstream[step, name] = drawn = rng.standard_normal(shape)
        return self.disturb(drawn)

    def synced(self, graph: Graph, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        return gradients


class _Rank:
    """One rank's part in a run. It runs kernels, and must have the reference's outputs."""

    def __init__(self, problem: Problem, deal: Deal, comm: Comm) -> None:
        self.problem, self.deal, self.comm = problem, deal, comm

    def begin(self, tracer: Tracer) -> Values:
        values = KernelValues(tracer, wide=self.deal.float64)
        evaluate_with(self.comm, values)
        return values

    def outputs(self, found: Any) -> dict[Any, Any]:
        rank, reference = self.comm.rank, self.deal.reference
        refuse_torch_gradients(found, f"The output of rank {rank}")
        outputs = outputs_of(found) if reference.several or isinstance(found, tuple) else {0: found}
        due = [name for name, layout in reference.layouts.items() if rank in layout.ranks]
        if (
            any(outputs.get(name) is None for name in due)
            or outputs.keys() - reference.layouts.keys()
        ):
            given = [name for name, x in outputs.items() if x is not None]
            raise Mismatch(
                f"Rank {rank} returns the outputs {given}, but should return {due}.",
                ranks=(rank,),
                cause="outputs",
            )
        return {name: outputs[name] for name in due}

    def upstream(self, step: int, name: Any, shape: Shape) -> Array:
        """This rank's shard of an output's gradient."""
        held = self.deal.upstream.get((step, name))
        # An output of the wrong shape or kind is reported when it is compared.
        if held is None or held.shard(self.comm.rank).shape != shape:
            return np.zeros(shape)
        return held.shard(self.comm.rank)

    def synced(self, graph: Graph, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.problem.sync:
            return gradients
        graph.phase = "backward"
        synced = self.problem.sync(self.comm, dict(gradients))
        graph.phase = "forward"
        if not isinstance(synced, Mapping) or synced.keys() != gradients.keys():
            raise TypeError(f"sync must return a dict of the gradients {list(gradients)}.")
        return dict(synced)
