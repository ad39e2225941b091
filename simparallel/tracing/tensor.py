"""Tensor: an array, a recipe for one, or a value in the graph being traced. And `apply`.

A Tensor's public names are MindSpore's, so other modules reach its inside by the functions here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from simparallel.driver import Driver
from simparallel.dtypes import FLOAT32, FLOAT64, DType, checked
from simparallel.errors import Unsupported, missing_name
from simparallel.graph import Graph, Node, Value
from simparallel.host.buffers import frozen
from simparallel.host.sites import show_site, user_site
from simparallel.host.types import Array
from simparallel.operators import Operator
from simparallel.operators.base import int_tuple
from simparallel.operators.gather import Gather
from simparallel.operators.pointwise import promoted
from simparallel.operators.shape import Fill
from simparallel.planner import Settings
from simparallel.sharded.conversion import require_regular
from simparallel.tracing import release
from simparallel.tracing.release import replaceable
from simparallel.tracing.subscript import select
from simparallel.tracing.symbols import Symbol, symbols_in
from simparallel.tracing.tensor_methods import TensorMethods
from simparallel.tracing.tracer import Tracer, active

# The operators whose result a user may take for the operand's own elements.
_VIEWS = """
    DiagPart EmbeddingLookup ExpandDims Flatten Gather GatherD GatherNd Identity Reshape ReverseV2
    Slice SparseGatherV2 Split Squeeze StopGradient StridedSlice Transpose Unstack
"""
VIEWS = frozenset(_VIEWS.split())


def apply(op: Operator, *operands: Any) -> Tensor:
    """The result of an operator that has one, and writes nothing. Outside a trace it runs now."""
    tracer = active()
    if tracer is None:
        found = _run_now(op, operands)
    else:
        found = Tensor._traced(record(tracer, op, operands)[0], tracer)
    if type(op).__name__ in VIEWS:
        mark_views(operands[0], found)
    return found


def record(
    tracer: Tracer,
    op: Operator,
    operands: Sequence[Any],
    label: str = "",
    attributes: dict[str, Any] | None = None,
) -> tuple[Value, ...]:
    """Add an operator to the graph, on tensors, arrays and numbers, and return all its outputs."""
    graph = tracer.graph
    graph.site = user_site(3)
    inputs: list[Any] = []
    for index, item in enumerate(operands):
        if isinstance(item, np.ndarray):
            item = Tensor(item)
        if isinstance(item, Tensor):
            inputs.append(item._lift(tracer, as_stored=index in op.writes))
        else:
            inputs.append(_number(graph, op, operands, index))
    graph.label, graph.attributes = label, attributes or {}
    try:
        found = op(*inputs)
    finally:
        graph.label, graph.attributes = "", {}
    return found if isinstance(found, tuple) else (found,)


def _number(graph: Graph, op: Operator, operands: Sequence[Any], index: int) -> Any:
    """An operand that is no tensor, as the operator takes it."""
    item = operands[index]
    if isinstance(item, float) and not op.promotes and any(map(_is_float64, operands)):
        return Fill(FLOAT64, (), float(item))()  # so that it is not rounded to float32
    if isinstance(item, np.generic):
        item = item.item()
    if not isinstance(item, int | float):
        raise TypeError(
            f"{type(op).__name__}{show_site(graph.site)} needs a tensor as input {index}, not "
            f"{type(item).__name__}."
        )
    return item if op.promotes else promoted([item])[0]


def _is_float64(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == FLOAT64


def _run_now(op: Operator, operands: Sequence[Any]) -> Tensor:
    settings = Settings(mode="stand_alone")

    def trace(_: object) -> Graph:
        with Tracer(settings) as tracer:
            tracer.finish([record(tracer, op, operands)[0]])
        return tracer.graph

    (output,) = Driver(trace, settings).step(trace, {}).output
    return Tensor(output.full())


def as_tensor(item: Any) -> Any:
    """An array as a Tensor, and anything else as it is."""
    return Tensor(item) if isinstance(item, np.ndarray) else item


def lift(tensor: Tensor, tracer: Tracer, *, as_stored: bool = False) -> Value:
    """A tensor as a value of the graph. A parameter is cast and laid out, unless `as_stored`."""
    return tensor._lift(tracer, as_stored=as_stored)


def load(item: Tensor | Array) -> Array:
    """The data, which must not be written to."""
    return item._load() if isinstance(item, Tensor) else item


def take(tensor: Tensor, source: Tensor) -> None:
    """Give a tensor the data of another."""
    tensor._take(source)


def hold(tensor: Tensor, array: Array | None, fetch: Callable[[], Array] | None = None) -> None:
    """Give a tensor an array of its own shape and dtype, or a function that fetches one."""
    tensor._array, tensor._draw, tensor._random = array, fetch, False


def has_array(tensor: Tensor) -> bool:
    """Whether it holds an array, and not a recipe for one."""
    return tensor._array is not None


def made_in_a_trace(tensor: Tensor) -> bool:
    return tensor._made_in is not None


def belongs_to(tensor: Tensor, tracer: Tracer) -> bool:
    """Whether each step has this tensor anew."""
    return tensor._tracer is tracer or tensor._made_in is tracer.mark


def become(tensor: Tensor, value: Value, tracer: Tracer) -> None:
    """Let later reads of a tensor of this trace see a write."""
    tensor._earlier += (tensor._lift(tracer),)
    tensor._value, tensor._tracer = value, tracer


def before_writes(tensor: Tensor, tracer: Tracer, nodes: Container[Node | None]) -> Value:
    """A tensor's value before any of these nodes wrote to it."""
    value = tensor._lift(tracer, as_stored=True)
    for earlier in reversed(tensor._earlier):
        if value.node in nodes:
            value = earlier
    return value


def mark_views(source: Any, found: Any) -> None:
    """Remember that results are views of a parameter, if `source` is one or is such a view."""
    if not isinstance(source, Tensor):
        return
    if source._is_part or source._is_state or written_tensor(source)._is_state:
        for view in found if isinstance(found, tuple) else (found,):
            view._is_part = True


def is_part(tensor: Tensor) -> bool:
    """Whether it is a slice of a tensor or a view of a parameter, which a write would not reach."""
    return tensor._is_part


def declared_shape(item: Any) -> tuple[int | Symbol, ...] | None:
    """The shape of a tensor that has a dynamic dimension."""
    return item._declared if isinstance(item, Tensor) else None


def edition(tensor: Tensor) -> int:
    """It changes whenever a tensor is given other data."""
    return tensor._edition


def is_traced(item: Any) -> bool:
    """Whether it is a tensor that a trace computed, which has no data."""
    return isinstance(item, Tensor) and item._value is not None


def was_written(tensor: Tensor) -> bool:
    """Whether an operator has written to a traced tensor."""
    return bool(tensor._earlier)


def written_tensor(tensor: Tensor) -> Tensor:
    """The tensor that a write to this one reaches: the result of a write stands for its target."""
    return tensor if tensor._written_to is None else tensor._written_to


def note_write(result: Tensor, target: Tensor) -> None:
    result._written_to = target


def outlive_step(tensor: Tensor) -> None:
    """A tensor that a cell holds is a constant from now on, even if this trace made it."""
    tensor._made_in = None


class Tensor(TensorMethods):
    """A tensor of global shape. Only an operator that writes, such as Assign, changes it.

    `Tensor(data, dtype)` copies its data; Python floats become float32. `Tensor(shape=, dtype=,
    init=)` allocates nothing until it is run.
    """

    __array_priority__ = 100
    _apply = staticmethod(apply)
    _array: Array | None = None
    _draw: Callable[[], Array] | None = None
    _value: Value | None = None
    _tracer: Tracer | None = None
    # The mark of the trace during which it was made from data.
    _made_in: object = None
    _is_part = _is_state = False
    # The values that it had in this trace before it was written.
    _earlier: tuple[Value, ...] = ()
    # The tensor that an operator such as Assign wrote this result to.
    _written_to: Tensor | None = None
    _random = False
    # How often it has been given other data.
    _edition = 0
    # Its shape as it was declared, if a dimension is dynamic. Such a size shows as -1.
    _declared: tuple[int | Symbol, ...] | None = None

    def __init__(
        self, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None
    ) -> None:
        if (input_data is None) == (shape is None):
            raise TypeError("A Tensor needs either input_data, or shape and dtype.")
        if tracer := active():
            self._made_in = tracer.mark
        if input_data is None:
            if declared := symbols_in(shape):
                self._declared = declared
                shape = [-1 if isinstance(size, Symbol) else size for size in declared]
            self._shape, self._dtype = int_tuple(shape, "shape"), checked(dtype or FLOAT32)
            if init is not None:
                self._draw, self._random = init.recipe(self._shape, self._dtype), init.random
            return
        try:
            array = np.array(input_data, None if dtype is None else checked(dtype), order="C")
        except ValueError:
            require_regular(input_data, "A tensor's data")
            raise
        if dtype is None:
            untyped = not hasattr(input_data, "dtype") and array.dtype == FLOAT64
            array = np.asarray(array, FLOAT32 if untyped else checked(array.dtype))
        self._array, self._shape, self._dtype = frozen(array), array.shape, array.dtype

    @staticmethod
    def _traced(value: Value, tracer: Tracer) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._value, tensor._tracer = value, tracer
        tensor._shape, tensor._dtype = value.shape, value.dtype
        return tensor

    @staticmethod
    def _new(data: Any, dtype: Any = None) -> Tensor:
        return Tensor(data, dtype)

    def _take(self, data: Tensor) -> None:
        if data._value is not None:
            raise Unsupported("A Parameter cannot take its data from a traced tensor; use Assign.")
        self._array, self._draw, self._random = data._array, data._draw, data._random
        self._shape, self._dtype = data._shape, data._dtype
        self._edition += 1

    def _load(self) -> Array:
        """The data, which must not be written to."""
        if self._array is not None:
            return self._array
        if self._draw is not None:
            return self._draw()
        self._require_data()
        raise ValueError(
            f"This tensor has a shape, {self._shape}, but no data: it can only be planned."
        )

    def _read(self) -> Array:
        """The data, for Python code to use."""
        self._require_data()
        return self._load()

    def _require_data(self) -> None:
        if self._value is not None:
            raise Unsupported(
                "A tensor's values cannot be read while its network is traced. Return it instead."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The element type, as a NumPy dtype."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    def asnumpy(self) -> Array:
        """A copy of the data."""
        return np.array(self._read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._read(), dtype) if copy else np.asarray(self._read(), dtype)

    def _decide(self, kind: type) -> Any:
        if self.size != 1:
            raise ValueError(
                f"Only a tensor of one element is a {kind.__name__}, not {self.shape}."
            )
        tracer = active()
        if tracer is None or (self._value is None and type(self) is Tensor):
            return kind(self._load().item())
        return tracer.decide(self._lift(tracer), kind)

    def _lift(self, tracer: Tracer, *, as_stored: bool = False) -> Value:
        """This tensor as a value of the graph being traced."""
        if self._value is None:
            return tracer.constant(self, self._load)
        if self._tracer is not tracer:
            raise ValueError("This tensor was computed in another trace, and has no values.")
        return self._value

    def __bool__(self) -> bool:
        return bool(self._decide(bool))

    def __int__(self) -> int:
        return int(self._decide(int))

    def __float__(self) -> float:
        return float(self._read().item())

    def __format__(self, spec: str) -> str:
        return format(self._read().item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A 0-d tensor has no length.")
        return self._shape[0]

    def __repr__(self) -> str:
        data = "" if self._array is None else f", value={self._array}"
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}{data})"

    def __str__(self) -> str:
        return repr(self) if self._array is None else str(self._array)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)  # to raise what the first lookup raised
        if name in release.current.methods:
            return partial(release.current.methods[name], self)
        raise missing_name(type(self).__name__, name)

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError(f"Only a 0-d tensor of integers is an index, not {self!r}.")
        return int(self)

    @replaceable
    def __getitem__(self, key: Any) -> Any:
        slicing, shape, indices, axis, order = select(key, self._shape, Tensor)
        part = self if slicing is None else apply(slicing, self)
        if part.shape != shape:
            part = part.reshape(shape)
        if indices is not None:
            part = apply(Gather(axis), part, indices)
        if order is not None:
            part = part.transpose(order)
        if part is not self:
            part._is_part = True
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        raise Unsupported(
            "Assigning to part of a tensor is not supported; use ops.TensorScatterUpdate or "
            "ops.Select for a new tensor, or ops.ScatterUpdate for a Parameter."
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


# The tensor that stands for a value of the graph being traced.
traced = Tensor._traced
