"""A Job is a function, its inputs and its settings: all that a trace needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simparallel.driver import Known
from simparallel.dtypes import checked
from simparallel.errors import Unsupported
from simparallel.graph import Graph, Spec, Value, Variable
from simparallel.planner import Settings
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, lift, load, traced, was_written
from simparallel.tracing.tracer import Tracer


class Assignment(NamedTuple):
    """A number or a string that a step's Python code gives to a cell's attribute."""

    cell: Any
    name: str
    value: Any


class Traced(NamedTuple):
    """A finished graph. `structure` is the function's result, with an _Output for each tensor."""

    graph: Graph
    structure: Any
    # The cells and constants that the trace read.
    sources: Sequence[Any] = ()
    assigned: Sequence[Assignment] = ()
    # The positions of the inputs whose new values are the graph's last outputs.
    written: Sequence[int] = ()

    def rebuild(self, outputs: Sequence[Any]) -> Any:
        return map_nested(
            lambda x: outputs[x.index] if isinstance(x, _Output) else x, self.structure
        )


@dataclass(slots=True)
class _Output:
    index: int


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    settings: Settings
    # Parameters that belong to the step even if it does not read them.
    parameters: Sequence[Parameter] = ()
    training: bool | None = None

    def trace(
        self,
        *,
        upstream: bool = False,
        known: Known | None = None,
        earlier: Mapping[str, Variable] | None = None,
        private: bool = False,
        return_inputs: bool = False,
    ) -> Traced:
        """Call the function on stand-ins for the inputs. `Tracer` explains the first options.

        `private` promises that whoever holds a node of the graph holds the graph too. With
        `return_inputs`, the new values of inputs that are written become further outputs.
        """
        with Tracer(
            self.settings, training=self.training, upstream=upstream, known=known, earlier=earlier
        ) as tracer:
            graph = tracer.graph
            args = [_enter(tracer, index, item) for index, item in enumerate(self.inputs)]
            for parameter in self.parameters:
                graph.read(parameter)
            outputs: list[Value] = []

            def leave(item: Any) -> Any:
                if not isinstance(item, Tensor):
                    return item
                outputs.append(lift(item, tracer))
                return _Output(len(outputs) - 1)

            try:
                structure = map_nested(leave, self.function(*args))
            finally:
                assigned = _take_back(tracer)
            written = []
            if return_inputs:
                written = [i for i, x in enumerate(args) if is_data(x) and was_written(x)]
            tracer.finish(outputs, [lift(args[index], tracer) for index in written])
        if private:
            graph.free_promptly()
        return Traced(graph, structure, tracer.sources(), assigned, written)


def _take_back(tracer: Tracer) -> list[Assignment]:
    """Undo what `construct` did to its cells' numbers: it counts once a step, not once a trace."""
    assigned = []
    for (_, name), (cell, before) in tracer.assigned.items():
        after = vars(cell).get(name, before)
        if type(after) is not type(before) or after != before:
            assigned.append(Assignment(cell, name, after))
        vars(cell)[name] = before
    return assigned


def is_data(item: Any) -> bool:
    """Whether an input is a tensor, and not something that the function takes as it is."""
    return isinstance(item, (Tensor, np.ndarray)) and not isinstance(item, Parameter)


def same_form(new: Sequence[Any], old: Sequence[Any]) -> bool:
    """Whether a trace made for one list of inputs serves for another."""
    return new is old or (len(new) == len(old) and all(map(_alike, new, old)))


def _alike(a: Any, b: Any) -> bool:
    if is_data(a) and is_data(b):
        return bool(a.shape == b.shape and a.dtype == b.dtype)
    if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
        return a is b  # their == is element-wise
    return a is b or (type(a) is type(b) and a == b)


def require_flat(inputs: Sequence[Any]) -> None:
    """Refuse tensors inside tuples, lists and dicts, which would not count as inputs."""
    for index, item in enumerate(inputs):
        if not is_data(item) and any(map(is_data, flatten(item))):
            raise Unsupported(
                f"Input {index} is a {type(item).__name__} of tensors. Pass each as its own input."
            )


def as_input(item: Any) -> Any:
    """Lists of numbers and other libraries' arrays become tensors. Anything else stays."""
    if isinstance(item, (Tensor, np.ndarray)) or item is None:
        return item
    if isinstance(item, list):
        return item if any(isinstance(x, Tensor) for x in flatten(item)) else Tensor(item)
    return np.asarray(item) if hasattr(item, "__array__") else item


def input_name(index: int) -> str:
    return f"input {index}"


def _enter(tracer: Tracer, index: int, item: Any) -> Any:
    if not is_data(item):
        return item
    spec = Spec(item.shape, checked(item.dtype))
    return traced(tracer.graph.leaf("input", input_name(index), spec, lambda: load(item)), tracer)


def map_nested(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply a function inside tuples, lists and dicts."""
    if isinstance(item, (tuple, list)):
        found = [map_nested(function, x) for x in item]
        return found if isinstance(item, list) else tuple(found)
    if isinstance(item, dict):
        return {key: map_nested(function, value) for key, value in item.items()}
    return function(item)


def flatten(item: Any) -> Iterator[Any]:
    if isinstance(item, (tuple, list, dict)):
        for part in item.values() if isinstance(item, dict) else item:
            yield from flatten(part)
    else:
        yield item
