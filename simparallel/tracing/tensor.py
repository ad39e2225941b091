"""Tensor: an array, a recipe for one, or a value in the graph being traced. And `apply`.

A Tensor's public names are MindSpore's. Tracing code uses `_traced` to wrap a graph's value,
`_lift` to get one, and `_load` and `_take` to read and replace data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from simparallel.driver import Driver
from simparallel.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType, checked, is_float
from simparallel.errors import Unsupported, missing_name
from simparallel.graph import Graph, Node, Value
from simparallel.host.buffers import frozen
from simparallel.host.sites import show_site, user_site
from simparallel.host.types import Array
from simparallel.operators import Operator, arithmetic, division, logic, rearrange, reduce
from simparallel.operators.base import dimension, int_tuple
from simparallel.operators.contraction import BatchMatMul
from simparallel.operators.extrema import Argmax, Argmin
from simparallel.operators.gather import Gather
from simparallel.operators.masking import MaskedFill
from simparallel.operators.matmul import MatMul
from simparallel.operators.pointwise import promoted
from simparallel.operators.scan import CumSum
from simparallel.operators.shape import Cast, Fill, Reshape
from simparallel.planner import Settings
from simparallel.sharded.conversion import require_regular
from simparallel.tracing import release
from simparallel.tracing.release import replaceable
from simparallel.tracing.subscript import select
from simparallel.tracing.symbols import Symbol, symbols_in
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


def _operator(kind: Any, *, on_booleans: Any = None, reflected: bool = False) -> Callable[..., Any]:
    """A method such as `__add__`."""

    def method(*operands: Any) -> Any:
        if kind not in (logic.Equal, logic.NotEqual):  # MindSpore's tensors never equal a list
            operands = tuple(Tensor(x) if isinstance(x, list | tuple) else x for x in operands)
        if not all(isinstance(x, Tensor | np.ndarray | np.generic | int | float) for x in operands):
            return NotImplemented
        logical = on_booleans and all(getattr(x, "dtype", type(x)) == BOOL for x in operands)
        op = on_booleans() if logical else kind()
        return apply(op, *(operands[::-1] if reflected else operands))

    return method


def _both_ways(kind: Any, on_booleans: Any = None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    forward = _operator(kind, on_booleans=on_booleans)
    return forward, _operator(kind, on_booleans=on_booleans, reflected=True)


def _product(a: Any, b: Any) -> Any:
    """`a @ b`: a vector counts as a row or a column, and leading dimensions broadcast."""
    a, b = (x if isinstance(x, Tensor) else Tensor(x) for x in (a, b))
    if not (a.ndim and b.ndim):
        raise ValueError(f"A matrix product cannot take a 0-d tensor: {a.shape} @ {b.shape}.")
    if b.ndim == 1:
        column = _product(a, b.reshape(-1, 1))
        return column.reshape(column.shape[:-1])
    if a.ndim == 1:
        row = _product(a.reshape(1, -1), b)
        return row.reshape(row.shape[:-2] + row.shape[-1:])
    if a.ndim == 2 < b.ndim:
        a = a.reshape(1, *a.shape)
    return apply(BatchMatMul() if a.ndim > 2 else MatMul(), a, b)


def _listed(arguments: tuple[Any, ...]) -> Any:
    """Sizes or axes that were given one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 else arguments


class Tensor:
    """A tensor of global shape. Only an operator that writes, such as Assign, changes it.

    `Tensor(data, dtype)` copies its data; Python floats become float32. `Tensor(shape=, dtype=,
    init=)` allocates nothing until it is run.
    """

    __array_priority__ = 100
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

    def _take(self, data: Tensor) -> None:
        if data._value is not None:
            raise Unsupported("A Parameter cannot take its data from a traced tensor; use Assign.")
        self._array, self._draw, self._random = data._array, data._draw, data._random
        self._shape, self._dtype = data._shape, data._dtype
        self._edition += 1

    def _belongs_to(self, tracer: Tracer) -> bool:
        """Whether each step has this tensor anew."""
        return self._tracer is tracer or self._made_in is tracer.mark

    def _become(self, value: Value, tracer: Tracer) -> None:
        self._earlier += (self._lift(tracer),)
        self._value, self._tracer = value, tracer

    def _before(self, tracer: Tracer, nodes: Container[Node | None]) -> Value:
        """Its value before any of these nodes wrote to it."""
        value = self._lift(tracer, as_stored=True)
        for earlier in reversed(self._earlier):
            if value.node in nodes:
                value = earlier
        return value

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

    def _lift(self, tracer: Tracer, as_stored: bool = False) -> Value:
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

    def __pos__(self) -> Tensor:
        return self

    __neg__, __abs__ = _operator(arithmetic.Neg), _operator(arithmetic.Abs)
    __invert__ = _operator(logic.LogicalNot)
    __add__, __radd__ = _both_ways(arithmetic.Add)
    __sub__, __rsub__ = _both_ways(arithmetic.Sub)
    __mul__, __rmul__ = _both_ways(arithmetic.Mul)
    __floordiv__, __rfloordiv__ = _both_ways(division.FloorDiv)
    __mod__, __rmod__ = _both_ways(division.FloorMod)
    __pow__, __rpow__ = _both_ways(division.Pow)
    __and__, __rand__ = _both_ways(logic.BitwiseAnd, logic.LogicalAnd)
    __or__, __ror__ = _both_ways(logic.BitwiseOr, logic.LogicalOr)
    __xor__, __rxor__ = _both_ways(logic.BitwiseXor, logic.NotEqual)
    __eq__, __ne__ = _operator(logic.Equal), _operator(logic.NotEqual)
    __lt__, __le__ = _operator(logic.Less), _operator(logic.LessEqual)
    __gt__, __ge__ = _operator(logic.Greater), _operator(logic.GreaterEqual)
    __hash__ = object.__hash__

    @replaceable
    def __truediv__(self, other: Any) -> Any:
        return _operator(arithmetic.RealDiv)(self, other)

    @replaceable
    def __rtruediv__(self, other: Any) -> Any:
        return _operator(arithmetic.RealDiv, reflected=True)(self, other)

    def __matmul__(self, other: Any) -> Any:
        return _product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _product(other, self)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """This tensor in another dtype. It is a new tensor, whatever `copy` is."""
        return apply(Cast(dtype), self)

    def reshape(self, *shape: Any) -> Any:
        """This tensor in another shape."""
        return apply(Reshape(_listed(shape)), self)

    view = reshape

    @replaceable
    def flatten(self, order: str = "C") -> Any:
        """This tensor in one dimension, row by row or, with order "F", column by column."""
        if order not in ("C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
        return (self.T if order == "F" else self).reshape(-1)

    ravel = flatten

    @replaceable
    def squeeze(self, axis: Any = None) -> Any:
        """This tensor without the dimensions `axis`, or without all of size 1."""
        return apply(rearrange.Squeeze(() if axis is None else axis), self)

    def expand_dims(self, axis: int) -> Any:
        """This tensor with a new dimension of size 1."""
        return apply(rearrange.ExpandDims(axis), self)

    def expand_as(self, x: Tensor) -> Any:
        """This tensor, broadcast to the shape of x."""
        return apply(rearrange.BroadcastTo(x.shape), self)

    @replaceable
    def transpose(self, *axes: Any) -> Any:
        """This tensor with its dimensions in the order `axes`, or reversed."""
        order = _listed(axes) if axes else None
        if order is None:
            order = tuple(reversed(range(self.ndim)))
        return apply(rearrange.Transpose(order), self)

    @property
    def T(self) -> Any:
        """This tensor with its dimensions reversed."""
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        """This tensor with two dimensions exchanged."""
        order = list(range(self.ndim))
        first, second = dimension(axis1, self.ndim), dimension(axis2, self.ndim)
        order[first], order[second] = second, first
        return self.transpose(order)

    def abs(self) -> Any:
        """The absolute values."""
        return self.__abs__()

    @replaceable
    def clip(self, xmin: Any, xmax: Any, dtype: Any = None) -> Any:
        """The values limited to an interval, whose ends take this tensor's dtype or are None."""
        if xmin is None and xmax is None:
            raise ValueError("clip needs xmin, xmax or both.")
        x = self._combined(logic.Maximum, xmin)._combined(logic.Minimum, xmax)
        return x if dtype is None else x.astype(dtype)

    def _combined(self, kind: Any, other: Any) -> Any:
        """An operator applied to this tensor and `other`, if there is one, in this dtype."""
        if other is None:
            return self
        if not isinstance(other, Tensor):
            # A Python float stays one, so that a check in float64 does not see it rounded.
            plain = isinstance(other, int | float) and is_float(self._dtype)
            return apply(kind(), self, other if plain else Tensor(other, self._dtype))
        return apply(kind(), self, other.astype(self._dtype))

    def masked_fill(self, mask: Any, value: Any) -> Any:
        """This tensor with `value` where the mask holds."""
        return apply(MaskedFill(), self, mask, value)

    def _reduced(self, kind: Any, axis: Any, keep: bool) -> Any:
        keep = bool(keep) if keep in (0, 1) else keep
        return apply(kind(keep_dims=keep, axis=() if axis is None else axis), self)

    def _only(self, where: Any, initial: Any) -> Any:
        """This tensor with `initial` outside `where`."""
        if where is True:
            return self
        if initial is None:
            raise ValueError("A maximum or minimum with `where` needs an `initial` value.")
        mask = where if isinstance(where, Tensor) else Tensor(where)
        return self.masked_fill(~mask, initial)

    @replaceable
    def sum(
        self, axis: Any = None, dtype: Any = None, keepdims: bool = False, initial: Any = None
    ) -> Any:
        """The sum over `axis`, or over everything, in `dtype`. Booleans are counted in int32."""
        if dtype is None:
            dtype = INT32 if self._dtype == BOOL else self._dtype
        summed = self if dtype == self._dtype else self.astype(dtype)
        return summed._reduced(reduce.ReduceSum, axis, keepdims)._combined(arithmetic.Add, initial)

    @replaceable
    def mean(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """The mean over `axis`, or over everything."""
        return self._reduced(reduce.ReduceMean, axis, keep_dims)

    @replaceable
    def var(self, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        """The sum of squared deviations over `axis`, divided by their number less `ddof`."""
        centred = self - self.mean(axis, keep_dims=True)
        total = (centred * centred).sum(axis, keepdims=keepdims)
        return total / (self.size // total.size - ddof)

    @replaceable
    def std(self, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        """The square root of `var`."""
        return apply(arithmetic.Sqrt(), self.var(axis, ddof, keepdims))

    @replaceable
    def max(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        """The maximum over `axis`, or over everything, of `initial` and what `where` marks."""
        found = self._only(where, initial)._reduced(reduce.ReduceMax, axis, keepdims)
        return found._combined(logic.Maximum, initial)

    @replaceable
    def min(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        """The minimum over `axis`, or over everything, of `initial` and what `where` marks."""
        found = self._only(where, initial)._reduced(reduce.ReduceMin, axis, keepdims)
        return found._combined(logic.Minimum, initial)

    @replaceable
    def all(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """Whether all booleans over `axis`, or all there are, are true."""
        return self._reduced(reduce.ReduceAll, axis, keep_dims)

    @replaceable
    def any(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """Whether any boolean over `axis`, or any at all, is true."""
        return self._reduced(reduce.ReduceAny, axis, keep_dims)

    def _along(self, axis: int | None) -> tuple[Any, int]:
        return (self.flatten(), 0) if axis is None else (self, axis)

    @replaceable
    def argmax(self, axis: int | None = None) -> Any:
        """The index of the first maximum along `axis`, or in the flattened tensor."""
        x, axis = self._along(axis)
        return apply(Argmax(axis), x)

    @replaceable
    def argmin(self, axis: int | None = None) -> Any:
        """The index of the first minimum along `axis`, or in the flattened tensor."""
        x, axis = self._along(axis)
        return apply(Argmin(axis), x)

    @replaceable
    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Any:
        """The running sums along `axis`, or of the flattened tensor, converted to `dtype`.

        Booleans and integers of under 32 bits are summed in int32.
        """
        narrow = self._dtype.kind in "biu" and self._dtype.itemsize < 4
        x, axis = (self.astype(INT32) if narrow else self)._along(axis)
        sums = apply(CumSum(axis=axis), x)
        return sums if dtype is None else sums.astype(dtype)
