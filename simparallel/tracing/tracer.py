"""The state of one trace, beside its graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from simparallel.driver import Known, Seen
from simparallel.dtypes import DType
from simparallel.graph import Graph, Result, Value, Variable
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.planner import Settings
from simparallel.tracing.evaluate import Values
from simparallel.tracing.named_strategies import impose


class TracedCall(NamedTuple):
    """A traced call: its result, its stretch of nodes, and the writes made by its end."""

    args: tuple[Any, ...]
    output: Any
    start: int
    stop: int
    writes: int


_active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
# The trace in progress on this thread. Without a function around it, a small check is 0.5% faster.
active: Callable[[], Tracer | None] = _active.get


class Tracer:
    """`training` overrides every cell's mode. `upstream` makes upstream gradients random.

    `known` has the values that the step starts from, where the leaves would load others. `earlier`
    has, by name, the variables whose values the run holds and their Parameters do not.
    """

    # What messages call the tensors that keep a write.
    state_class = "Parameter"

    def __init__(
        self,
        settings: Settings,
        training: bool | None = None,
        upstream: bool = False,
        known: Known | None = None,
        earlier: Mapping[str, Variable] | None = None,
    ) -> None:
        self.graph, self.settings = Graph(), settings
        self.training, self.upstream = training, upstream
        self.known, self._earlier = known or {}, earlier or {}
        # The dtype to which the cell being traced casts its floats.
        self.precision: DType | None = None
        # By id of the cell: its path, and its latest call, which a gradient may reuse.
        self.paths: dict[int, str] = {}
        self.calls: dict[int, tuple[Any, TracedCall]] = {}
        # The cells with those paths, and the innermost call's cell with its random primitives.
        self.cells: list[Any] = []
        self.cell: Any = None
        self.made: dict[str, int] = {}
        # How many turns interleaved operators take, and by (value, turns) each one's part of it.
        self.turns = 0
        self.parts: dict[tuple[Value, Any], Sequence[Value]] = {}
        # By path: how many counts of random draws have been named after it.
        self.numbers: dict[str, int] = {}
        # By (id of the cell, attribute): the cell, and the number or string that it had before.
        self.assigned: dict[tuple[int, str], tuple[Any, Any]] = {}
        # Tensors that are made during this trace carry it, and do not keep the trace alive.
        self.mark = object()
        self._needed: list[tuple[Sequence[Value], str]] = []
        self._guards = 0
        # Guards on parameters that the step had not used yet, by their place among the results.
        self._early: dict[int, Variable] = {}
        # By id, the parameters whose values were read as Python data.
        self.peeked: dict[int, Variable] = {}
        self._values: Values | None = None
        self._constants: dict[int, tuple[Any, Value]] = {}

    def __enter__(self) -> Tracer:
        self._token = _active.set(self)
        self.graph.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.graph.__exit__()
        _active.reset(self._token)
        # These refer to this tracer, which would then wait for the cycle collector.
        self.calls.clear()
        self._values = None

    def constant(self, source: Any, load: Callable[[], Array]) -> Value:
        if id(source) not in self._constants:
            name = f"constant {len(self._constants)}"
            self._constants[id(source)] = source, self.graph.leaf("constant", name, source, load)
        return self._constants[id(source)][1]

    def decide(self, value: Value, kind: type) -> Any:
        """Evaluate a tensor for Python's control flow, and record the outcome as a guard."""
        outcome = kind(self._at_next_guard(value).item())
        self.graph.results.append(Result("guard", outcome, value))
        return outcome

    def _at_next_guard(self, value: Value) -> Array:
        key = "guard", str(self._guards)
        self._guards += 1
        if key in self.known:
            return self.known[key]
        self._values = self._values or Values(self, wide=True)
        return self._values.of(value)

    def uses(self, variable: Variable) -> bool:
        """Whether a variable is state of this step, so far."""
        leaf = self.graph.state.get(variable.name)
        return leaf is not None and leaf.variable is variable

    def _is_held(self, variable: Variable) -> bool:
        return self._earlier.get(variable.name) is variable

    def depends_on(self, variable: Variable) -> bool:
        """Whether the run has taken a variable's values already, in this step or before it."""
        if self._is_held(variable) or id(variable) in self.peeked:
            return True
        if not self.uses(variable):
            return False
        first, *later = self.graph.versions[variable.name]
        return bool(later) or any(first in node.inputs for node in self.graph.nodes)

    def sources(self) -> list[Any]:
        """The cells and the constant tensors that this trace has read."""
        return self.cells + [source for source, _ in self._constants.values()]

    def returns(self, value: Value) -> bool:
        """Whether a value is an input that the caller gets back once it is written."""
        leaves = self.graph.leaves
        return value.node is None and any(x.value is value and x.kind == "input" for x in leaves)

    def require_use(self, values: Sequence[Value], refusal: str) -> None:
        """Refuse this trace at its end if nothing has used any of these values."""
        self._needed.append((values, refusal))

    def refuse_lost_writes(self) -> None:
        if not self._needed:
            return
        graph = self.graph
        used = {value for node in graph.nodes for value in node.inputs}
        used.update(graph.losses, [x.value for x in graph.results], *graph.versions.values())
        for values, refusal in self._needed:
            if used.isdisjoint(values):
                raise TypeError(refusal)

    def has_constant(self, source: Any) -> bool:
        return id(source) in self._constants

    def peek(self, variable: Variable) -> Array:
        """A parameter's values at this point of the step. They are guarded, as a condition is."""
        self.peeked[id(variable)] = variable
        if self.uses(variable) or self._is_held(variable):
            value = self.graph.read(variable)
        else:  # it need not become state, and may share its name with what does
            self._early[len(self.graph.results)] = variable
            value = self.constant(variable, variable.load)
        seen = Seen(variable.name, self._at_next_guard(value))
        self.graph.results.append(Result("guard", seen, value))
        return frozen(np.array(seen.array, variable.dtype))

    def link_guards(self) -> None:
        """Let a guard on a parameter that has become state since watch that state."""
        graph = self.graph
        for index, variable in self._early.items():
            if self.uses(variable):
                graph.results[index].value = graph.state_of(variable)

    def finish(self, outputs: list[Value], inputs: Sequence[Value] = ()) -> None:
        """The new values of written `inputs` become further outputs."""
        graph = self.graph
        self.link_guards()
        like = {result.value: result.like for result in graph.results}
        graph.results[:0] = [Result("output", i, x, like.get(x)) for i, x in enumerate(outputs)]
        self.refuse_lost_writes()
        for index, value in enumerate(inputs, len(outputs)):
            graph.results.insert(index, Result("output", index, value))
        graph.finish()
        if self.settings.strategies:
            impose(self.settings.strategies, graph)
