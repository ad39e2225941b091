"""Steps a function of Tensors on one side of check_spmd, with its gradients and its optimizer.

The driver cannot do this. It plans a finished graph and runs it later, whereas a rank's collectives
need their values while the function is still being traced. So each step is traced anew and
evaluated on the way, and the reference's side takes nothing from the planner.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from simparallel import autodiff
from simparallel.dtypes import is_float
from simparallel.foreign.problem import Key, Operand, Problem
from simparallel.frontend.cell import Cell
from simparallel.frontend.nn.optim import Optimizer
from simparallel.graph import Graph, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.planner import Settings
from simparallel.tracing.evaluate import Values
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, lift, traced
from simparallel.tracing.tracer import Tracer


class Side(Protocol):
    """What differs between the reference's steps and a rank's."""

    def begin(self, tracer: Tracer) -> Values:
        """The evaluator of a new step."""

    def outputs(self, found: Any) -> dict[Any, Any]:
        """The outputs in what the function returned."""

    def upstream(self, step: int, name: Any, shape: Shape) -> Array:
        """The gradient of an output."""

    def synced(self, graph: Graph, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """The gradients as the optimizer gets them."""


class Steps:
    """Steps of a function of Tensors. Its state is kept here, and no Parameter changes."""

    def __init__(
        self,
        problem: Problem,
        side: Side,
        function: Any,
        arrays: Mapping[str, Array | None],
    ) -> None:
        self.problem, self.side, self.function = problem, side, function
        self.arrays = {name: array for name, array in arrays.items() if array is not None}
        self.parameters = {
            x.name: Parameter(
                Tensor(self.arrays[x.name], x.dtype), x.name, requires_grad=x.source.requires_grad
            )
            for x in problem.arguments
            if isinstance(x, Operand) and isinstance(x.source, Parameter) and x.name in self.arrays
        }
        if isinstance(function, Cell):
            self._adopt(function.parameters_dict())
        self.known = {("state", name): self.arrays[name] for name in self.parameters}
        self.trained = [
            p for p in self.parameters.values() if p.requires_grad and p.follows is None
        ]
        self.optimizer = (
            problem.optimizer(self.trained) if problem.optimizer and self.trained else None
        )
        if not (self.optimizer is None or isinstance(self.optimizer, Optimizer)):
            raise TypeError(f"optimizer must make an optimizer, not {self.optimizer!r}.")

    def _adopt(self, own: Mapping[str, Parameter]) -> None:
        due = [x.name for x in self.problem.parameters if x.name in self.arrays]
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
        for step in range(1, self.problem.steps + 1):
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
        problem, graph, values = self.problem, tracer.graph, self.side.begin(tracer)
        items = {
            x.name: self._enter(tracer, x) for x in problem.arguments if isinstance(x, Operand)
        }
        outputs = self.side.outputs(self.function(*problem.bound(items)))
        found = {("output", name): x for name, x in outputs.items()}
        if not graph.losses:
            gradients = self._gradients(tracer, step, items, outputs)
            found.update({("gradient", name): x for name, x in gradients.items()})
            if self.optimizer:
                self.optimizer(tuple([gradients[p.name] for p in self.trained]))
        elif self.optimizer or problem.sync:
            raise ValueError(
                "This function takes its own gradients, so it takes no optimizer= or sync=."
            )
        for parameter in self.parameters.values():
            graph.read(parameter)
        for name, versions in graph.versions.items():
            # Even a parameter that this side leaves alone, because the other side may write it.
            if len(versions) > 1 or name in self.parameters:
                found["state", name] = traced(versions[-1], tracer)
        return {
            key: values.of(lift(x, tracer)) if isinstance(x, Tensor) else x
            for key, x in found.items()
        }

    def _enter(self, tracer: Tracer, operand: Operand) -> Any:
        name = operand.name
        if name in self.parameters or name not in self.arrays:
            return self.parameters.get(name)
        array = self.arrays[name]
        if not (is_float(array.dtype) or self.problem.cells or isinstance(operand.source, Tensor)):
            return array.copy()
        spec = Spec(array.shape, operand.dtype)
        return traced(tracer.graph.leaf("input", name, spec, lambda: array), tracer)

    def _gradients(
        self, tracer: Tracer, step: int, items: Mapping[str, Any], outputs: Mapping[Any, Any]
    ) -> dict[str, Tensor]:
        problem, graph = self.problem, tracer.graph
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
                seeds.append((lift(x, tracer), seed))
        sources = {
            x.name: [lift(items[x.name], tracer)]
            for x in problem.operands
            if isinstance(x.source, Tensor)
            and not isinstance(x.source, Parameter)
            and is_float(x.dtype)
            and x.name in self.arrays
        }
        for parameter in self.trained:
            graph.read(parameter)
            sources[parameter.name] = graph.versions[parameter.name]
        found = autodiff.gradients(graph, list(graph.nodes), seeds, list(sources.values()))
        gradients = {name: traced(value, tracer) for name, value in zip(sources, found)}
        return self.side.synced(graph, gradients)
