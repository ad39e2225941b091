"""How one side of check_spmd runs: the reference on whole tensors, or a rank on its shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from simparallel import autodiff
from simparallel.dtypes import DType, is_float, wide
from simparallel.errors import Mismatch, Unsupported
from simparallel.foreign.gradients import refuse_torch_gradients
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.optim import Optimizer
from simparallel.graph import Graph, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.judging.expectation import Disturb, kept, prepared, snapshot, undisturbed
from simparallel.layout import Layout
from simparallel.operators.custom import without_kernels
from simparallel.planner import Settings
from simparallel.sharded.array import ShardedArray, shard
from simparallel.sharded.conversion import as_array, read_only
from simparallel.tracing.comm import Comm, evaluate_with
from simparallel.tracing.evaluate import KernelValues, Values
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import Tracer


class Key(NamedTuple):
    """A result: an "output", a "gradient", or the "state" that a step leaves."""

    step: int
    role: str
    name: Any


class Operand(NamedTuple):
    """An input or a Cell's parameter. `source` is the object that the caller gave."""

    name: str
    source: Any
    array: Array
    dtype: DType
    layout: Layout


def settled(layout: Layout) -> Layout:
    """The layout of a value's gradient: each term of a pending sum has the whole of it."""
    return dataclasses.replace(layout, partial=(), reduction="sum")


def outputs_of(found: Any) -> dict[Any, Any]:
    """A function's outputs, by position or by key."""
    if isinstance(found, Mapping):
        return dict(found)
    return dict(enumerate(found)) if isinstance(found, tuple | list) else {0: found}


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


@dataclasses.dataclass(frozen=True)
class Sides:
    """`arguments` are Operands, or things that are passed as they are."""

    reference: Any
    function: Any
    arguments: Sequence[Any]
    parameters: Sequence[Operand]
    out_layout: Callable[[Any, int, int], Layout]
    seed: int
    steps: int
    optimizer: Callable[[list[Parameter]], Optimizer] | None
    sync: Callable[[Comm, dict[str, Tensor]], Mapping[str, Tensor]] | None

    @cached_property
    def operands(self) -> list[Operand]:
        return [x for x in (*self.arguments, *self.parameters) if isinstance(x, Operand)]

    @cached_property
    def cells(self) -> bool:
        return isinstance(self.reference, Cell) or _is_cell(self.function)

    @cached_property
    def traced(self) -> bool:
        return self.cells or any(isinstance(x.source, Tensor) for x in self.operands)

    def run_reference(self, disturb: Disturb = undisturbed, *, float64: bool) -> Reference:
        """The reference's run in float64, or else in float32 and its Tensors' own dtypes."""
        arrays = {x.name: prepared(x.array, disturb, float64=float64) for x in self.operands}
        return _Unsharded(self, disturb, float64=float64).run(arrays)

    def run_reference_as_given(self) -> Reference:
        """The reference's run in the dtypes that the inputs have."""
        arrays = {x.name: x.array.copy() for x in self.operands}
        return _Unsharded(self, undisturbed, float64=False).run(arrays)

    def deal(self, reference: Reference, *, float64: bool) -> Deal:
        operands, upstream = {}, {}
        for index, x in enumerate(self.operands):
            array = wide(x.array) if float64 else x.array
            operands[x.name] = shard(array, x.layout, seed=self.seed + index)
        for (step, name), array in reference.upstream.items():
            upstream[step, name] = shard(array, settled(reference.layouts[name]))
        return Deal(reference, operands, upstream, float64=float64)

    def on_rank(self, deal: Deal, comm: Comm) -> dict[Key, Any]:
        """One rank's results. It owns its inputs, and gets None for those that it does not hold."""
        arrays = {
            name: held.shard(comm.rank).copy() if comm.rank in held.layout.ranks else None
            for name, held in deal.operands.items()
        }
        side = _Rank(self, deal, comm)
        if not self.traced:
            outputs = side.outputs(self.function(comm, *self.bound(arrays)))
            # The next rank may fill the same buffers.
            return {Key(1, "output", name): snapshot(x, "An output") for name, x in outputs.items()}
        function = self.function
        if not self.cells:
            function = partial(function, comm)
        elif not isinstance(function, Cell):
            function = function() if isinstance(function, type) else function(comm)
            if not isinstance(function, Cell):
                raise TypeError(f"The reference is a Cell, so a rank needs one, not {function!r}.")
        return _Training(self, side, function, arrays).run()

    def bound(self, items: Mapping[str, Any]) -> list[Any]:
        return [items[x.name] if isinstance(x, Operand) else read_only(x) for x in self.arguments]


def _is_cell(item: Any) -> bool:
    return isinstance(item, Cell) or (isinstance(item, type) and issubclass(item, Cell))


class _Unsharded:
    """One run of the reference. It decides what the outputs are, and runs no kernel under test."""

    def __init__(self, sides: Sides, disturb: Disturb, *, float64: bool) -> None:
        self.sides, self.disturb, self.float64 = sides, disturb, float64
        self._layouts: dict[Any, Layout] = {}
        self._several = False
        self._upstream: dict[tuple[int, Any], Array] = {}
        self._graphs: list[Graph] = []

    def run(self, arrays: Mapping[str, Array]) -> Reference:
        sides = self.sides
        with without_kernels():
            if sides.traced:
                found = _Training(sides, self, sides.reference, arrays).run()
            else:
                outputs = self.outputs(sides.reference(*sides.bound(arrays)))
                found = {Key(1, "output", name): x for name, x in outputs.items()}
        follows, dtypes = {}, {x.dtype for x in sides.operands}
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
            self._layouts[name] = self.sides.out_layout(name, len(outputs), ndim)
        return outputs

    def upstream(self, step: int, name: Any, shape: Shape) -> Array:
        """A random gradient for an output."""
        layout = self._layouts[name]
        if layout.reduction not in ("sum", "mean"):
            raise Unsupported(f"The gradient of an output in layout {layout} is not supported.")
        layout.require_fit(shape, f"output {name!r}")
        rng = np.random.default_rng([self.sides.seed, step, list(self._layouts).index(name)])
        self._upstream[step, name] = drawn = rng.standard_normal(shape)
        return self.disturb(drawn)

    def synced(self, graph: Graph, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        return gradients


class _Rank:
    """One rank's part in a run. It runs kernels, and must have the reference's outputs."""

    def __init__(self, sides: Sides, deal: Deal, comm: Comm) -> None:
        self.sides, self.deal, self.comm = sides, deal, comm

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
        if not self.sides.sync:
            return gradients
        graph.phase = "backward"
        synced = self.sides.sync(self.comm, dict(gradients))
        graph.phase = "forward"
        if not isinstance(synced, Mapping) or synced.keys() != gradients.keys():
            raise TypeError(f"sync must return a dict of the gradients {list(gradients)}.")
        return dict(synced)


class _Training:
    """Steps of a function of Tensors. Its state is kept here, and no Parameter changes."""

    def __init__(
        self,
        sides: Sides,
        side: _Unsharded | _Rank,
        function: Any,
        arrays: Mapping[str, Array | None],
    ) -> None:
        self.sides, self.side, self.function = sides, side, function
        self.arrays = {name: array for name, array in arrays.items() if array is not None}
        self.parameters = {
            x.name: Parameter(
                Tensor(self.arrays[x.name], x.dtype), x.name, requires_grad=x.source.requires_grad
            )
            for x in sides.arguments
            if isinstance(x, Operand) and isinstance(x.source, Parameter) and x.name in self.arrays
        }
        if isinstance(function, Cell):
            self._adopt(function.parameters_dict())
        self.known = {("state", name): self.arrays[name] for name in self.parameters}
        self.trained = [
            p for p in self.parameters.values() if p.requires_grad and p.follows is None
        ]
        self.optimizer = sides.optimizer(self.trained) if sides.optimizer and self.trained else None
        if not (self.optimizer is None or isinstance(self.optimizer, Optimizer)):
            raise TypeError(f"optimizer must make an optimizer, not {self.optimizer!r}.")

    def _adopt(self, own: Mapping[str, Parameter]) -> None:
        due = [x.name for x in self.sides.parameters if x.name in self.arrays]
        if set(own) != set(due):
            raise ValueError(
                f"A rank's Cell has the parameters {sorted(own)}, but its share of the "
                f"reference's is {sorted(due)}. They are paired by name."
            )
        for name, parameter in own.items():
            if parameter.shape != self.arrays[name].shape:
                raise ValueError(
                    f"A rank's parameter {name!r} has shape {parameter.shape}, but its shard of "
                    f"the reference's has {self.arrays[name].shape}. Give its layout in "
                    "param_layouts."
                )
        self.parameters |= own

    def run(self) -> dict[Key, Any]:
        results, earlier = {}, dict[str, Any](self.parameters)
        for step in range(1, self.sides.steps + 1):
            settings = Settings(mode="stand_alone")
            with Tracer(
                settings, training=True, upstream=False, known=self.known, earlier=earlier
            ) as tracer:
                found = self._step(tracer, step)
            state = tracer.graph.state
            earlier |= {name: state[name].variable for kind, name in found if kind == "state"}
            results.update({Key(step, *key): x for key, x in found.items()})
            self.known = self.known | {key: x for key, x in found.items() if key[0] == "state"}
        return results

    def _step(self, tracer: Tracer, step: int) -> dict[tuple[str, Any], Any]:
        sides, graph, values = self.sides, tracer.graph, self.side.begin(tracer)
        items = {x.name: self._enter(tracer, x) for x in sides.arguments if isinstance(x, Operand)}
        outputs = self.side.outputs(self.function(*sides.bound(items)))
        found = {("output", name): x for name, x in outputs.items()}
        if not graph.losses:
            gradients = self._gradients(tracer, step, items, outputs)
            found.update({("gradient", name): x for name, x in gradients.items()})
            if self.optimizer:
                self.optimizer(tuple([gradients[p.name] for p in self.trained]))
        elif self.optimizer or sides.sync:
            raise ValueError(
                "This function takes its own gradients, so it takes no optimizer= or sync=."
            )
        for parameter in self.parameters.values():
            graph.read(parameter)
        for name, versions in graph.versions.items():
            # Even a parameter that this side leaves alone, because the other side may write it.
            if len(versions) > 1 or name in self.parameters:
                found["state", name] = Tensor._traced(versions[-1], tracer)
        return {
            key: values.of(x._lift(tracer)) if isinstance(x, Tensor) else x
            for key, x in found.items()
        }

    def _enter(self, tracer: Tracer, operand: Operand) -> Any:
        name = operand.name
        if name in self.parameters or name not in self.arrays:
            return self.parameters.get(name)
        array = self.arrays[name]
        if not (is_float(array.dtype) or self.sides.cells or isinstance(operand.source, Tensor)):
            return array.copy()
        spec = Spec(array.shape, operand.dtype)
        return Tensor._traced(tracer.graph.leaf("input", name, spec, lambda: array), tracer)

    def _gradients(
        self, tracer: Tracer, step: int, items: Mapping[str, Any], outputs: Mapping[Any, Any]
    ) -> dict[str, Tensor]:
        sides, graph = self.sides, tracer.graph
        for name, leaf in graph.state.items():
            if name not in self.parameters and getattr(leaf.variable, "requires_grad", False):
                raise ValueError(
                    f"The parameter {name!r} is used, but is neither an input nor in the "
                    "reference's Cell, so its gradient would go unchecked."
                )
        seeds: list[tuple[Value, Value]] = []
        for name, x in outputs.items():
            if isinstance(x, Tensor) and is_float(x.dtype):
                array = self.side.upstream(step, name, x.shape)
                seed = graph.leaf("upstream", str(name), Spec(x.shape, x.dtype), array.view)
                seeds.append((x._lift(tracer), seed))
        sources = {
            x.name: [items[x.name]._lift(tracer)]
            for x in sides.operands
            if isinstance(x.source, Tensor)
            and not isinstance(x.source, Parameter)
            and is_float(x.dtype)
            and x.name in self.arrays
        }
        for parameter in self.trained:
            graph.read(parameter)
            sources[parameter.name] = graph.versions[parameter.name]
        found = autodiff.gradients(graph, list(graph.nodes), seeds, list(sources.values()))
        gradients = {name: Tensor._traced(value, tracer) for name, value in zip(sources, found)}
        return self.side.synced(graph, gradients)
