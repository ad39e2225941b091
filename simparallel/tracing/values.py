"""For frontend code that is written on the graph's values, and not with primitives."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from simparallel.dtypes import DType, computable
from simparallel.graph import Value
from simparallel.operators.shape import Cast, Fill, Reshape
from simparallel.operators.state import Choose
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, lift, traced
from simparallel.tracing.tracer import Tracer, active


def tracing() -> Tracer:
    tracer = active()
    if tracer is None:
        raise TypeError("This can be called only inside a cell's construct.")
    return tracer


def value_of(tensor: Tensor) -> Value:
    """A tensor's value in the graph. A parameter keeps its stored dtype."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"A tensor is needed, not {type(tensor).__name__}.")
    return lift(tensor, tracing(), as_stored=True)


def used_value(tensor: Tensor) -> Value:
    """A tensor's value as an operator reads it: a parameter is cast and laid out first."""
    return lift(tensor, tracing())


def tensor_of(value: Value) -> Tensor:
    return traced(value, tracing())


def wide(tensor: Tensor) -> Value:
    """A tensor's value, in at least float32."""
    value: Value = Cast(computable(tensor.dtype))(value_of(tensor))
    return value


def scalar(number: Tensor | Value | float, dtype: DType) -> Value:
    """A number, or a tensor of one element, as a 0-d value of `dtype`."""
    if isinstance(number, Tensor):
        number = value_of(number)
    value: Value = (
        Cast(dtype)(Reshape(())(number)) if isinstance(number, Value) else Fill(dtype, (), number)()
    )
    return value


def write(parameter: Parameter, value: Value) -> None:
    """Give a parameter a new value, rounded to its dtype."""
    tracing().graph.write(parameter, Cast(parameter.dtype)(value))


class updating:
    """The nodes added inside belong to the update, so they follow their operands' layouts."""

    def __enter__(self) -> None:
        self._graph = graph = tracing().graph
        self._phase, graph.phase, graph.site = graph.phase, "update", None

    def __exit__(self, *_: object) -> None:
        self._graph.phase = self._phase


@contextmanager
def undone_if(flag: Value) -> Iterator[None]:
    """The writes made inside count only in the steps where a 0-d boolean is false.

    Unlike a Python `if`, this needs no retrace, and each rank decides on its own copy of the flag.
    """
    graph = tracing().graph
    before = {name: len(versions) for name, versions in graph.versions.items()}
    yield
    with updating():
        for name, versions in graph.versions.items():
            old = versions[before.get(name, 1) - 1]
            if versions[-1] is not old:
                chosen = Choose()(old, versions[-1], flag)
                chosen.like = versions[0]
                versions.append(chosen)
