"""Parameters: named tensors that a step can write."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.graph import Graph, Value
from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.operators.shape import Cast, Identity, StopGradient
from simparallel.operators.state import Assign
from simparallel.planner import given_layouts
from simparallel.tracing.recipes import initializer
from simparallel.tracing.tensor import Tensor, apply, hold, lift, load, made_in_a_trace, take
from simparallel.tracing.tracer import Tracer, active

UNNAMED = "Parameter"


def _augmented(operator: Callable[..., Any], symbol: str) -> Callable[..., Any]:
    """As in MindSpore, `p -= x` only gives the name `p` to a new tensor."""

    def method(parameter: Parameter, other: Any) -> Any:
        result = operator(parameter, other)
        if (tracer := active()) and isinstance(result, Tensor):
            refusal = f"`{symbol}` on a variable does not write to {parameter.name!r}. Use Assign."
            tracer.require_use([lift(result, tracer)], refusal)
        return result

    return method


class Parameter(Tensor):
    """State of a network or an optimizer. Placing its cell in another prefixes its name."""

    # The parameter whose layout this one takes, if this is optimizer state.
    follows: Parameter | None = None
    # How often its values were set, and how often a network's run has written them.
    _edits = _steps = 0
    _is_state = True
    # The counts or the layout in which the network takes it, from a `parameter_plan`.
    _planned: Any = None
    # How it lay when a sharded network last used it.
    _lay: Layout | None = None
    # The layout in which the ranks store it once a network is compiled, and how many they are.
    _home: tuple[Layout, int] | None = None
    # The group in which a cluster would fuse its collectives. It changes no result.
    comm_fusion = 1

    def __init__(
        self,
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
    ) -> None:
        if layerwise_parallel:
            raise Unsupported("layerwise_parallel=True is not supported.")
        if tracer := active():
            self._made_in = tracer.mark
        self.name = name or UNNAMED
        self.requires_grad = requires_grad
        self.parallel_optimizer = parallel_optimizer
        self._take(default_input if isinstance(default_input, Tensor) else Tensor(default_input))

    def _take(self, data: Tensor) -> None:
        super()._take(data)
        self._edits += 1

    def load(self) -> Array:
        """The current values, read-only."""
        return self._load()

    def _read(self) -> Array:
        tracer = active()
        return self._load() if tracer is None else tracer.peek(self)

    @property
    def drawn_per_slice(self) -> bool:
        """Whether MindSpore would draw each slice by itself, as for a random initializer."""
        return self._random

    @property
    def data(self) -> Parameter:
        """This parameter, as in MindSpore."""
        return self

    def value(self) -> Parameter:
        """This parameter, as in MindSpore."""
        return self

    def set_data(self, data: Any) -> Parameter:
        """Replace the values. The shape must stay, and the dtype does.

        In a run that has already used or read this parameter, it is a write, as Assign is.
        """
        tracer = active()
        writes = tracer is not None and tracer.depends_on(self)
        if not (isinstance(data, Tensor) and (writes or data.dtype == self.dtype)):
            data = Tensor(data, self.dtype)
        if data.shape != self.shape:
            raise ValueError(
                f"{self.name!r} has shape {self.shape}; the new data has {data.shape}."
            )
        if tracer and writes:
            tracer.graph.write(
                self, Assign()(tracer.graph.read(self), lift(data, tracer, as_stored=True))
            )
        else:
            self._take(data)
        return self

    def add_pipeline_stage(self, stage: int) -> None:
        """Accepted as in MindSpore. A parameter lies on the first stage that uses it."""

    def clone(self, init: Any = "same") -> Any:
        """A new parameter of this shape, with these values or those of an initializer.

        In a run, a copy is a tensor with the values of that step, through which no gradient passes.
        """
        if active() and isinstance(init, str) and init == "same":
            return apply(StopGradient(), self)
        return self._twin(init)

    def _twin(self, init: Any) -> Parameter:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        vars(twin).pop("_planned", None)
        if not (isinstance(init, str) and init == "same"):
            take(twin, initializer(init, self.shape, self.dtype))
        return twin

    def _lift(self, tracer: Tracer, *, as_stored: bool = False) -> Value:
        value = tracer.graph.read(self)
        if self._planned is not None and not as_stored and tracer.graph.phase == "forward":
            value = laid_out(tracer.graph, value, self._planned)
        if tracer.precision is None or as_stored or not is_float(value.dtype):
            return value
        cast: Value = Cast(tracer.precision)(value)
        return cast

    __iadd__, __isub__ = _augmented(Tensor.__add__, "+="), _augmented(Tensor.__sub__, "-=")
    __imul__, __itruediv__ = _augmented(Tensor.__mul__, "*="), _augmented(Tensor.__truediv__, "/=")

    def __repr__(self) -> str:
        return (
            f"Parameter(name={self.name}, shape={self.shape}, dtype={self.dtype}, "
            f"requires_grad={self.requires_grad})"
        )


def plan_layout(parameter: Parameter, entry: Any) -> None:
    """Let the network take a parameter in a tuple of counts or a layout."""
    given_layouts.as_counts((entry,), "parameter_plan")
    parameter._planned = entry


def laid_out(graph: Graph, value: Value, entry: Any) -> Value:
    """A value in a tuple of counts or a layout."""
    counts, layouts = given_layouts.as_counts((entry,), "parameter_plan")
    node = graph.add(Identity(), (value,))
    node.strategy, node.attributes = counts, {given_layouts.INPUTS: layouts} if layouts else {}
    return node.outputs[0]


def note_layout(parameter: Parameter, layout: Layout) -> None:
    parameter._lay = layout


def last_layout(parameter: Parameter) -> Layout | None:
    """How a parameter lay when a network last used it, if that ran on several ranks."""
    return parameter._lay


def note_home(parameter: Parameter, layout: Layout, devices: int) -> None:
    parameter._home = layout, devices


def home_of(parameter: Parameter) -> tuple[Layout, int] | None:
    """How the ranks store a parameter, and how many they are, if a sharded network has used it."""
    return parameter._home


def advance(parameter: Parameter, array: Array) -> None:
    """Give a parameter the values that a network's step has left. That is no edit."""
    hold(parameter, load(Tensor(array, parameter.dtype)))
    parameter._steps += 1


def advance_lazily(parameter: Parameter, fetch: Callable[[], Array]) -> None:
    """`advance`, to values that stay where they are until they are needed."""
    hold(parameter, None, fetch)
    parameter._steps += 1


def settle(parameter: Parameter) -> None:
    """Fetch the values that `advance_lazily` left."""
    hold(parameter, parameter.load())


def revision(parameter: Parameter) -> tuple[int, int]:
    """It changes whenever a parameter's values do."""
    return parameter._edits, parameter._steps


def require_unreplaced(earlier: Mapping[str, Any], graph: Graph) -> None:
    """State goes on by name, which is right only for a parameter that each trace makes anew."""
    for name, leaf in graph.state.items():
        new: Any = leaf.variable
        if earlier.get(name, new) is not new and not made_in_a_trace(new):
            raise Unsupported(
                f"The parameter {name!r} was replaced by another during a run. Use set_data."
            )


class Edits:
    """Tells a run that holds its own copy of the state which parameters have new values."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Parameter, int, int]] = {}

    def since(self, written: Container[str]) -> dict[str, Parameter]:
        """Those that changed since `note`.

        Where the run has `written` a parameter itself, another run's steps do not count.
        """
        return {
            name: parameter
            for name, (parameter, edits, steps) in self._seen.items()
            if parameter._edits != edits or (parameter._steps != steps and name not in written)
        }

    def note(self, parameters: Mapping[str, Any]) -> None:
        self._seen |= {name: (x, x._edits, x._steps) for name, x in parameters.items()}


class ParameterTuple(tuple[Parameter, ...]):
    """A tuple of parameters."""

    def __new__(cls, iterable: Iterable[Parameter]) -> ParameterTuple:
        items = tuple(iterable)
        for item in items:
            if not isinstance(item, Parameter):
                raise TypeError(f"A ParameterTuple holds Parameters, not {type(item).__name__}.")
        return super().__new__(cls, items)

    def clone(self, prefix: str, init: Any = "same") -> ParameterTuple:
        """A twin of each parameter, named "prefix.name", that lies on the ranks as it does."""
        twins = [parameter._twin(init) for parameter in self]
        for twin, parameter in zip(twins, self):
            twin.name, twin.follows = f"{prefix}.{parameter.name}", parameter
        return ParameterTuple(twins)
