"""A Graph is built operator by operator, with no Cell around it."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from simparallel import graph as ir
from simparallel.dtypes import FLOAT32, is_float
from simparallel.errors import Unsupported
from simparallel.frontend import ops
from simparallel.frontend.primitives.backward import BACKWARD
from simparallel.host.types import Array
from simparallel.planner import Settings
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, load, traced
from simparallel.tracing.tracer import Tracer, active

_open: ContextVar[Graph | None] = ContextVar("explicit graph", default=None)


class _Builder(Tracer):
    state_class = "Variable"

    def returns(self, value: ir.Value) -> bool:
        return False

    def decide(self, value: ir.Value, kind: type) -> Any:
        raise Unsupported("An explicit graph cannot branch on a tensor's value; use ops.Select.")

    def peek(self, variable: ir.Variable) -> Any:
        self.peeked[id(variable)] = variable
        return variable.load()


class Graph:
    """The operators that are applied inside its `with` block. After the block it cannot change.

    A run computes the outputs and the writes to variables, in the order in which they were added.
    """

    def __init__(self) -> None:
        self._tracer = _Builder(Settings())
        self._outputs: list[ir.Value] = []
        self._state = "new"

    def __enter__(self) -> Graph:
        if self._state != "new":
            raise ValueError("A Graph is built in one `with` block. Make a new Graph.")
        if active() is not None:
            raise ValueError("A Graph cannot be built inside another, or inside a network.")
        self._state, self._token = "open", _open.set(self)
        self._tracer.__enter__()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._tracer.__exit__()
        _open.reset(self._token)
        self._state = "failed"
        if kind is None:
            graph = self._tracer.graph
            graph.results[:0] = [ir.Result("output", *pair) for pair in enumerate(self._outputs)]
            self._tracer.refuse_lost_writes()
            nodes = graph.nodes
            graph.finish()
            _require_variables(nodes, graph)
            _mark_phases(graph)
            self._state = "built"

    def set_outputs(self, *tensors: Tensor) -> None:
        """Say which tensors a run returns."""
        if _open.get() is not self:
            raise ValueError("set_outputs must be called inside the graph's `with` block.")
        if self._outputs:
            raise ValueError("This graph already has its outputs. Give them all in one call.")
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"Output {index} must be a tensor, not {type(tensor).__name__}.")
        self._outputs = [tensor._lift(self._tracer) for tensor in tensors]


def built(graph: Graph) -> ir.Graph:
    """The nodes and leaves of a graph whose block has ended."""
    if graph._state != "built":
        reason = "raised an error" if graph._state == "failed" else "has not ended"
        raise ValueError(f"This Graph is not built: its `with` block {reason}.")
    return graph._tracer.graph


def copied_parameters(graph: Graph) -> dict[int, ir.Variable]:
    """The parameters whose own values were read as Python data in a graph's block, by id."""
    return graph._tracer.peeked


def _is_update(node: ir.Node) -> bool:
    return 0 in node.op.writes and not node.op.follows


def _require_variables(nodes: list[ir.Node], graph: ir.Graph) -> None:
    """An update of anything else would be lost, even if its result is used."""
    held = {value for versions in graph.versions.values() for value in versions}
    for node in nodes:
        if node.phase == "forward" and _is_update(node):
            for operand in node.op.writes:
                if node.inputs[operand] not in held:
                    raise TypeError(
                        f"{node} writes to its input {operand}, which must be a Variable."
                    )


def _mark_phases(graph: ir.Graph) -> None:
    """Updates and a written-out backward pass follow their operands, as derived ones do."""
    for node in graph.nodes:
        if node.phase != "forward":
            continue
        if _is_update(node):
            node.phase, weight = "update", node.inputs[0]
            for value in [node.inputs[operand] for operand in node.op.writes if operand]:
                leaves = not (value.node or weight.node or weight.like) and value is not weight
                if node.strategy is None and leaves and value.shape == weight.shape:
                    value.like = value.like or weight
        elif node.kind in BACKWARD or any(
            x.node and x.node.phase != "forward" for x in node.inputs
        ):
            node.phase = "backward"
        node.follows |= node.phase != "forward"


def _tracer(what: str) -> Tracer:
    graph = _open.get()
    if graph is None or active() is not graph._tracer:
        raise ValueError(f"{what} must be used inside the `with` block of a Graph.")
    return graph._tracer


def _described(kind: str, name: str, shape: Any, dtype: Any) -> Tensor:
    if not isinstance(name, str) or not name:
        raise TypeError(f"{kind} needs a name as its first argument, not {name!r}.")
    if shape is None:
        raise TypeError(f"{kind} {name!r} needs a shape, such as (8, 4).")
    return Tensor(shape=shape, dtype=dtype)


def Data(name: str, shape: tuple[int, ...], dtype: Any = FLOAT32) -> Tensor:
    """An input of the graph being built, with its global shape."""
    tracer, form = _tracer("Data"), _described("Data", name, shape, dtype)
    if any(leaf.key == ("input", name) for leaf in tracer.graph.leaves):
        raise ValueError(f"This graph already has an input named {name!r}.")
    spec = ir.Spec(form.shape, form.dtype)
    return traced(tracer.graph.leaf("input", name, spec, partial(load, form)), tracer)


def Constant(value: Any, dtype: Any = None) -> Tensor:
    """A copy of an array or a number, which any graph can use. Python floats become float32."""
    return Tensor(value, dtype)


class Variable(Parameter):
    """State that a Session holds under this name. Any graph can use it; `Assign` fills it."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any = FLOAT32) -> None:
        super().__init__(_described("Variable", name, shape, dtype), name)

    def _load(self) -> Array:
        raise ValueError(f"The values of {self.name!r} are in a Session: see its `variables`.")

    def _augmented(self, other: Any) -> Any:
        raise TypeError(f"`+=` and its kin do not write to {self.name!r}. Use Assign.")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _augmented

    def set_data(self, data: Any) -> Parameter:
        """Refused: a Variable gets its values from `Assign`."""
        raise ValueError(f"{self.name!r} holds no data. Run a graph that assigns it.")


def Assign(variable: Variable, value: Any) -> Tensor:
    """Write a value of the same shape to a variable. Later operators read the new value."""
    _tracer("Assign")
    if not isinstance(variable, Parameter):
        raise TypeError(f"Assign writes to a Variable, not to a {type(variable).__name__}.")
    if isinstance(value, Tensor | np.ndarray):
        lossy = f"{value.dtype} values" if is_float(value.dtype) else ""
    else:
        lossy = str(value) if isinstance(value, float | np.floating) and value % 1 else ""
    if lossy and not is_float(variable.dtype):
        raise TypeError(
            f"Assign would truncate {lossy} to fit {variable.name!r}, which is {variable.dtype}. "
            "Use ops.Cast if that is meant."
        )
    written: Tensor = ops.Assign()(variable, value)
    return written
