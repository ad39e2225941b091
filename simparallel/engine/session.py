"""A Session plans explicit graphs, runs them, and holds the variables that they share."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from simparallel import driver
from simparallel import graph as ir
from simparallel.arguments import require_positive
from simparallel.bus import SimulatedBus
from simparallel.checking import Report
from simparallel.driver import Run
from simparallel.dtypes import checked
from simparallel.engine import building
from simparallel.engine.building import Graph, Variable
from simparallel.errors import Unsupported
from simparallel.host import collector
from simparallel.host.types import Array
from simparallel.planner import Settings
from simparallel.report import Plan
from simparallel.runtime import Placed, Stepper
from simparallel.runtime.scattering import scatter
from simparallel.runtime.stepper import as_array
from simparallel.sharded.array import ShardedArray
from simparallel.tracing.job import as_input, is_data
from simparallel.tracing.parameter import Edits
from simparallel.tracing.tensor import load

Inputs = Mapping[str, Any] | Sequence[Any]


class _Added:
    """A graph in a session."""

    def __init__(self, graph: ir.Graph, settings: Settings, bus: SimulatedBus) -> None:
        with collector.paused():
            self.graph, self.plan = graph, driver.plan(graph, settings)
            self.stepper = Stepper(self.plan.partition, bus)
        self.inputs = {leaf.name: leaf.value for leaf in graph.leaves if leaf.kind == "input"}
        self.written = {result.key for result in graph.results if result.role == "state"}
        # What an Assign merely overwrites is not read.
        self.read = {result.value for result in graph.results}
        for node in graph.nodes:
            self.read.update(node.inputs[1:] if node.kind == "Assign" else node.inputs)


class Session:
    """Runs graphs on `devices` ranks. Graphs share the variables that have the same name.

    The options are those of `sp.plan`, and the context does not change them. A call that fails
    changes no variable.
    """

    def __init__(
        self,
        devices: int = 1,
        *,
        mode: str = "semi_auto_parallel",
        rules: str = "mindspore",
        split: str = "",
        enable_alltoall: bool = False,
        dataset_strategy: Any = "data_parallel",
    ) -> None:
        self._settings = Settings(
            devices=devices,
            mode=mode,
            rules=rules,
            split=split,
            enable_alltoall=enable_alltoall,
            dataset_strategy=dataset_strategy,
        )
        self._bus = SimulatedBus(self._settings.devices)
        self._graphs: dict[Hashable, _Added] = {}
        self._declared: dict[str, ir.Spec] = {}
        # The parameters that bring values of their own, of which a name can have only one.
        self._parameters: dict[str, Any] = {}
        self._copied: dict[int, ir.Variable] = {}
        self._written: set[str] = set()
        self._variables: dict[str, Placed] = {}
        self._edits = Edits()
        self._lock = threading.Lock()

    @property
    def variables(self) -> dict[str, ShardedArray]:
        """The variables that have values, by name. Later runs do not change what is returned."""
        return self._arrays(self._variables)

    def add_graph(self, graph_id: Hashable, graph: Graph) -> Plan:
        """Plan a graph and keep it under an id, such as a number or a string."""
        if not isinstance(graph, Graph):
            raise TypeError(f"add_graph takes an id and then a Graph, not {type(graph).__name__}.")
        built = building.built(graph)
        specs = {name: ir.Spec(x.value.shape, x.value.dtype) for name, x in built.state.items()}
        with self._lock:
            if self._has(graph_id):
                raise ValueError(f"This session already has a graph {graph_id!r}.")
            for name, spec in specs.items():
                if (known := self._declared.get(name, spec)) != spec:
                    raise ValueError(
                        f"Graph {graph_id!r} has the variable {name!r} as {_show(spec)}, but this "
                        f"session has it as {_show(known)}."
                    )
            parameters = {
                name: leaf.variable
                for name, leaf in built.state.items()
                if not isinstance(leaf.variable, Variable)
            }
            for name, parameter in parameters.items():
                if self._parameters.get(name, parameter) is not parameter:
                    raise ValueError(
                        f"Graph {graph_id!r} and an earlier one have different parameters named "
                        f"{name!r}. Name them apart, or use one parameter in both."
                    )
            copied = self._copied | building.copied_parameters(graph)
            written = self._written | {x.key for x in built.results if x.role == "state"}
            for name, parameter in (self._parameters | parameters).items():
                if name in written and id(parameter) in copied:
                    raise Unsupported(
                        f"With graph {graph_id!r}, this session would write {name!r}, which was "
                        "read as Python data in a graph's `with` block. That copy cannot follow "
                        "the writes. Use the parameter as a tensor, or read it before the block."
                    )
            added = self._graphs[graph_id] = _Added(built, self._settings, self._bus)
            self._copied, self._written = copied, written
            self._declared |= specs
            self._edits.note({k: x for k, x in parameters.items() if k not in self._parameters})
            self._parameters |= parameters
        return added.plan

    def run_graph(self, graph_id: Hashable, inputs: Inputs = ()) -> Run:
        """Run a graph once. `inputs` are global arrays, by name or in the order of their `Data`.

        The run's `output` is the graph's one output, or a tuple; `params` has its variables.
        """
        with self._lock:
            added = self._find(graph_id)
            sources = self._sources(graph_id, inputs)
            given: dict[tuple[str, str], Array | Placed] = {}
            for leaf in added.graph.leaves:
                if (
                    leaf.kind == "state"
                    and leaf.value in added.read
                    and leaf.name in self._variables
                ):
                    given[leaf.key] = self._variables[leaf.name]
                elif leaf.kind in ("input", "state"):
                    given[leaf.key] = sources[leaf.value]()
            outcome = driver.step_once(added.plan, added.stepper, given)
            state = {
                name: placed
                for name, placed in added.stepper.hand_over().items()
                if name in added.written or added.graph.state[name].value in added.read
            }
            self._variables = self._variables | state
        run = driver.run_of(added.plan, outcome, self._arrays(state))
        output = run.output[0] if len(run.output) == 1 else run.output
        return dataclasses.replace(run, output=output, input_grads=())

    def check_graph(
        self,
        graph_id: Hashable,
        inputs: Inputs = (),
        *,
        steps: int = 1,
        randomize: bool | None = None,
    ) -> Report:
        """Compare runs from the variables' present values with the unsharded ones, in float64.

        It does what `sp.check` does with the same `randomize`, and changes no variable.
        """
        require_positive(steps=steps)
        with self._lock:
            graph, sources = copy.copy(self._find(graph_id).graph), self._sources(graph_id, inputs)
        graph.leaves = [
            dataclasses.replace(leaf, load=sources[leaf.value]) for leaf in graph.leaves
        ]
        graph.state = {leaf.name: leaf for leaf in graph.leaves if leaf.kind == "state"}
        return driver.check(lambda _: graph, self._settings, steps=steps, randomize=randomize)

    def _arrays(self, variables: Mapping[str, Placed]) -> dict[str, ShardedArray]:
        return {name: as_array(*placed, self._bus) for name, placed in variables.items()}

    def _has(self, graph_id: Hashable) -> bool:
        try:
            return graph_id in self._graphs
        except TypeError:
            raise TypeError(
                "A graph's id comes first, and is hashable, such as a number or a string. This "
                f"{type(graph_id).__name__} is not."
            ) from None

    def _find(self, graph_id: Hashable) -> _Added:
        if not self._has(graph_id):
            known = ", ".join(map(repr, self._graphs)) or "none"
            raise ValueError(f"This session has no graph {graph_id!r}. It has: {known}.")
        return self._graphs[graph_id]

    def _sources(self, graph_id: Hashable, inputs: Inputs) -> dict[ir.Value, Callable[[], Array]]:
        """For each leaf, a function that gives its global value."""
        added = self._graphs[graph_id]
        sources = {leaf.value: leaf.load for leaf in added.graph.leaves}
        for name, item in _named(graph_id, added.inputs, inputs).items():
            sources[added.inputs[name]] = partial(load, item)
        self._follow_parameters()
        unassigned = []
        for name, leaf in added.graph.state.items():
            if leaf.value not in added.read:
                sources[leaf.value] = partial(np.zeros, leaf.value.shape, leaf.value.dtype)
            elif name in self._variables:
                sources[leaf.value] = as_array(*self._variables[name], self._bus).full
            elif isinstance(leaf.variable, Variable):
                unassigned.append(repr(name))
        if unassigned:
            more = f" and {len(unassigned) - 3} more" if len(unassigned) > 3 else ""
            raise ValueError(
                f"Graph {graph_id!r} reads unassigned variables: {', '.join(unassigned[:3])}"
                f"{more}. First run a graph that assigns them."
            )
        return sources

    def _follow_parameters(self) -> None:
        """A parameter that was given new values, such as a learning rate, starts from them."""
        edited = self._edits.since(self._written)
        for name, parameter in edited.items():
            if (held := self._variables.get(name)) is not None:
                shards = scatter(parameter.load(), held.slot, self._bus)
                self._variables[name] = Placed(held.slot, shards)
        self._edits.note(edited)


def _named(graph_id: Hashable, wanted: Mapping[str, ir.Value], inputs: Inputs) -> dict[str, Any]:
    """The inputs by name, once each is found to fit its Data."""
    takes = f"Graph {graph_id!r} takes the inputs {list(wanted)}"
    if isinstance(inputs, tuple | list):
        if len(inputs) != len(wanted):
            raise ValueError(f"{takes}, but was given {len(inputs)}.")
        inputs = dict(zip(wanted, inputs))
    if not isinstance(inputs, Mapping):
        raise TypeError(f"{takes} in a list or a dict, not in a {type(inputs).__name__}.")
    if inputs.keys() != wanted.keys():
        raise ValueError(f"{takes}, not {list(inputs)}.")
    given = {}
    for name, item in inputs.items():
        needs = f"Graph {graph_id!r} needs its input {name!r} as {_show(wanted[name])}"
        try:
            item = given[name] = as_input(item)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"{needs}. {error}"
            ) from None
        if not is_data(item):
            raise TypeError(f"{needs}, not as a {type(item).__name__}.")
        if (item.shape, checked(item.dtype)) != (wanted[name].shape, wanted[name].dtype):
            raise ValueError(f"{needs}, not {_show(item)}.")
    return given


def _show(tensor: Any) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
