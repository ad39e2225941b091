"""How one side of check_spmd runs: the reference on whole tensors, or a rank on its shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simparallel import autodiff
from simparallel.errors import Mismatch, Unsupported
from simparallel.foreign.expectation import Disturb, kept, prepared, snapshot
from simparallel.frontend.cell import Cell
from simparallel.frontend.comm import Comm
from simparallel.frontend.eager import Values
from simparallel.frontend.nn.optim import Optimizer
from simparallel.frontend.parameter import Parameter
from simparallel.frontend.tensor import Tensor
from simparallel.frontend.tracer import Tracer
from simparallel.graph import Spec, Value
from simparallel.graph.dtypes import DType, is_float
from simparallel.host.buffers import Array
from simparallel.layout import Layout, Shape
from simparallel.planner import Settings
from simparallel.reference import wide
from simparallel.runtime.arrays import as_array, read_only
from simparallel.runtime.sharded import ShardedArray, shard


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


@dataclasses.dataclass
class Sides:
    """`arguments` are Operands, or things that are passed as they are."""

    reference: Any
    function: Any
    arguments: Sequence[Any]
    parameters: Sequence[Operand]
    out_layout: Callable[[Any, int, int], Layout]
    float64: bool
    seed: int
    steps: int
    optimizer: Callable[[list[Parameter]], Optimizer] | None
    sync: Callable[[Comm, dict[str, Tensor]], Mapping[str, Tensor]] | None

    def __post_init__(self) -> None:
        self.operands = [x for x in (*self.arguments, *self.parameters) if isinstance(x, Operand)]
        self.cells = isinstance(self.reference, Cell) or _is_cell(self.function)
        self.traced = self.cells or any(isinstance(x.source, Tensor) for x in self.operands)
        self._shards = {
            x.name: shard(wide(x.array) if self.float64 else x.array, x.layout, seed=self.seed + i)
            for i, x in enumerate(self.operands)
        }
        # What the reference's run tells the ranks: the outputs, their upstream gradients, and the
        # parameter whose layout each piece of optimizer state has.
        self.layouts: dict[Any, Layout] = {}
        self.follows: dict[str, str] = {}
        self._upstream: dict[tuple[int, Any], ShardedArray] = {}
        self._several = False
        # The dtypes that the inputs have, or that a reference on Tensors computes in.
        self.dtypes = {x.dtype for x in self.operands}

    def whole(self, disturb: Disturb, float64: bool) -> dict[Key, Array]:
        """The reference's results."""
        arrays = {x.name: prepared(x.array, disturb, float64) for x in self.operands}
        if self.traced:
            found = _Training(self, None, self.reference, arrays, float64, disturb).run()
        else:
            outputs = self.outputs(None, self.reference(*self.bound(arrays)))
            found = {Key(1, "output", name): x for name, x in outputs.items()}
        return {key: kept(x, f"The reference's {key.role}") for key, x in found.items()}

    def on_rank(self, comm: Comm) -> dict[Key, Any]:
        """One rank's results. It owns its inputs, and gets None for those that it does not hold."""
        arrays = {
            name: held.shard(comm.rank).copy() if comm.rank in held.layout.ranks else None
            for name, held in self._shards.items()
        }
        if not self.traced:
            outputs = self.outputs(comm, self.function(comm, *self.bound(arrays)))
            # The next rank may fill the same buffers.
            return {Key(1, "output", name): snapshot(x, "An output") for name, x in outputs.items()}
        function = self.function
        if not self.cells:
            function = partial(function, comm)
        elif not isinstance(function, Cell):
            function = function() if isinstance(function, type) else function(comm)
            if not isinstance(function, Cell):
                raise TypeError(f"The reference is a Cell, so a rank needs one, not {function!r}.")
        return _Training(self, comm, function, arrays, self.float64, lambda x: x).run()

    def bound(self, items: Mapping[str, Any]) -> list[Any]:
        return [items[x.name] if isinstance(x, Operand) else read_only(x) for x in self.arguments]

    def outputs(self, comm: Comm | None, found: Any) -> dict[Any, Any]:
        """The outputs that this side must have. The reference's decide what they are."""
        if comm is None:
            outputs, self._several = outputs_of(found), isinstance(found, tuple | list | Mapping)
            for name, x in outputs.items():
                ndim = (
                    x.ndim if isinstance(x, Tensor) else as_array(x, "The reference's output").ndim
                )
                self.layouts[name] = self.out_layout(name, len(outputs), ndim)
            return outputs
        outputs = outputs_of(found) if self._several or isinstance(found, tuple) else {0: found}
        due = [name for name, layout in self.layouts.items() if comm.rank in layout.ranks]
        if any(outputs.get(name) is None for name in due) or outputs.keys() - self.layouts.keys():
            given = [name for name, x in outputs.items() if x is not None]
            raise Mismatch(
                f"Rank {comm.rank} returns the outputs {given}, but should return {due}.",
                ranks=(comm.rank,),
                cause="outputs",
            )
        return {name: outputs[name] for name in due}

    def upstream(self, comm: Comm | None, step: int, name: Any, shape: Shape) -> Array:
        """A random gradient for an output, or a rank's shard of it."""
        layout = self.layouts[name]
        if layout.reduction not in ("sum", "mean"):
            raise Unsupported(f"The gradient of an output in layout {layout} is not supported.")
        if (step, name) not in self._upstream:
            rng = np.random.default_rng([self.seed, step, list(self.layouts).index(name)])
            layout.require_fit(shape, f"output {name!r}")
            self._upstream[step, name] = shard(rng.standard_normal(shape), settled(layout))
        held = self._upstream[step, name]
        part = held.full() if comm is None else held.shard(comm.rank)
        # An output of the wrong shape is reported when it is compared.
        return part if part.shape == shape else np.zeros(shape)


def _is_cell(item: Any) -> bool:
    return isinstance(item, Cell) or (isinstance(item, type) and issubclass(item, Cell))


class _Training:
    """Steps of a function of Tensors. Its state is kept here, and no Parameter changes."""

    def __init__(
        self,
        sides: Sides,
        comm: Comm | None,
        function: Any,
        arrays: Mapping[str, Array | None],
        float64: bool,
        disturb: Disturb,
    ) -> None:
        self.sides, self.comm, self.function = sides, comm, function
        self.float64, self.disturb = float64, disturb
        self.arrays = {name: array for name, array in arrays.items() if array is not None}
        self.parameters = {
            x.name: Parameter(Tensor(self.arrays[x.name], x.dtype), x.name, x.source.requires_grad)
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
            with Tracer(Settings(mode="stand_alone"), True, False, self.known, earlier) as tracer:
                found = self._step(tracer, step)
            state = tracer.graph.state
            earlier |= {name: state[name].variable for kind, name in found if kind == "state"}
            results.update({Key(step, *key): x for key, x in found.items()})
            self.known = self.known | {key: x for key, x in found.items() if key[0] == "state"}
        return results

    def _step(self, tracer: Tracer, step: int) -> dict[tuple[str, Any], Any]:
        sides, graph, values = self.sides, tracer.graph, Values(tracer, self.float64)
        if self.comm:
            self.comm._values = values
        items = {x.name: self._enter(tracer, x) for x in sides.arguments if isinstance(x, Operand)}
        outputs = sides.outputs(self.comm, self.function(*sides.bound(items)))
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
                variable: Any = graph.state[name].variable
                if self.comm is None and variable.follows is not None:
                    sides.follows[name] = variable.follows.name
        if self.comm is None:
            sides.dtypes.update(x.dtype for node in graph.nodes for x in node.outputs)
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
                array = self.disturb(sides.upstream(self.comm, step, name, x.shape))
                seed = graph.leaf("upstream", str(name), Spec(x.shape, x.dtype), array.view)
                seeds.append((x._lift(tracer), seed))
        sources = {
            x.name: [items[x.name]._lift(tracer)]
            for x in sides.operands
            if type(x.source) is Tensor and is_float(x.dtype) and x.name in self.arrays
        }
        for parameter in self.trained:
            graph.read(parameter)
            sources[parameter.name] = graph.versions[parameter.name]
        found = autodiff.gradients(graph, list(graph.nodes), seeds, list(sources.values()))
        gradients = {name: Tensor._traced(value, tracer) for name, value in zip(sources, found)}
        if self.comm and sides.sync:
            graph.phase = "backward"
            synced = sides.sync(self.comm, dict(gradients))
            graph.phase = "forward"
            if not isinstance(synced, Mapping) or synced.keys() != gradients.keys():
                raise TypeError(f"sync must return a dict of the gradients {list(gradients)}.")
            return dict(synced)
        return gradients
