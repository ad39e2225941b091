"""Tensor: an array, a recipe for one, or a value in the graph being traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from simparallel.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType, checked, is_float
from simparallel.errors import Unsupported, missing_name
from simparallel.graph import Node, Value
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.operators.base import dimension, int_tuple
from simparallel.sharded.conversion import require_regular
from simparallel.tracing.tracer import Tracer, active


def _operator(name: str, on_booleans: str = "", reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if name not in ("Equal", "NotEqual"):  # MindSpore's tensors never equal a list
            operands = tuple(Tensor(x) if isinstance(x, list | tuple) else x for x in operands)
        if not all(isinstance(x, Tensor | np.ndarray | np.generic | int | float) for x in operands):
            return NotImplemented
        logical = on_booleans and all(getattr(x, "dtype", type(x)) == BOOL for x in operands)
        primitive = _primitive(on_booleans if logical else name)
        return primitive(*(operands[::-1] if reflected else operands))

    return method


def _both_ways(name: str, on_booleans: str = "") -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name, on_booleans), _operator(name, on_booleans, reflected=True)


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
    return _primitive("BatchMatMul" if a.ndim > 2 else "MatMul")(a, b)


def _listed(arguments: tuple[Any, ...]) -> Any:
    """Sizes or axes that were given one by one, or as one sequence."""
    return arguments[0] if len(arguments) == 1 else arguments


def _primitive(name: str, *attributes: Any) -> Any:
    from simparallel.frontend import ops  # which needs this module first

    return getattr(ops, name)(*attributes)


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
    # Whether it is a slice of a tensor or a view of a parameter, which a write would not reach.
    _is_part = False
    # The values that it had in this trace before it was written.
    _earlier: tuple[Value, ...] = ()
    # The tensor that an operator such as Assign wrote this result to.
    _written_to: Tensor | None = None
    _random = False

    def __init__(
        self, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None
    ) -> None:
        if (input_data is None) == (shape is None):
            raise TypeError("A Tensor needs either input_data, or shape and dtype.")
        if tracer := active():
            self._made_in = tracer.mark
        if input_data is None:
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

    def _belongs_to(self, tracer: Tracer) -> bool:
        """Whether each step has this tensor anew."""
        return self._tracer is tracer or self._made_in is tracer.mark

    def _become(self, value: Value, tracer: Tracer) -> None:
        self._earlier += (self._lift(tracer),)
        self._value, self._tracer = value, tracer

    def _before(self, tracer: Tracer, nodes: Container[Node | None]) -> Value:
        """Its value before any of these nodes wrote to it."""
        value = self._lift(tracer, True)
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
        raise missing_name(type(self).__name__, name)

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError(f"Only a 0-d tensor of integers is an index, not {self!r}.")
        return int(self)

    def __getitem__(self, key: Any) -> Any:
        from simparallel.tracing.subscript import subscript  # which needs this module first

        part = subscript(self, key)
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

    __neg__, __abs__, __invert__ = _operator("Neg"), _operator("Abs"), _operator("LogicalNot")
    __add__, __radd__ = _both_ways("Add")
    __sub__, __rsub__ = _both_ways("Sub")
    __mul__, __rmul__ = _both_ways("Mul")
    __truediv__, __rtruediv__ = _both_ways("RealDiv")
    __floordiv__, __rfloordiv__ = _both_ways("FloorDiv")
    __mod__, __rmod__ = _both_ways("FloorMod")
    __pow__, __rpow__ = _both_ways("Pow")
    __and__, __rand__ = _both_ways("BitwiseAnd", "LogicalAnd")
    __or__, __ror__ = _both_ways("BitwiseOr", "LogicalOr")
    __xor__, __rxor__ = _both_ways("BitwiseXor", "NotEqual")
    __eq__, __ne__ = _operator("Equal"), _operator("NotEqual")
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")
    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> Any:
        return _product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _product(other, self)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """This tensor in another dtype. It is a new tensor, whatever `copy` is."""
        return _primitive("Cast")(self, dtype)

    def reshape(self, *shape: Any) -> Any:
        """This tensor in another shape."""
        return _primitive("Reshape")(self, _listed(shape))

    view = reshape

    def flatten(self, order: str = "C") -> Any:
        """This tensor in one dimension, row by row or, with order "F", column by column."""
        if order not in ("C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {order!r}.")
        return (self.T if order == "F" else self).reshape(-1)

    ravel = flatten

    def squeeze(self, axis: Any = None) -> Any:
        """This tensor without the dimensions `axis`, or without all of size 1."""
        return _primitive("Squeeze", () if axis is None else axis)(self)

    def expand_dims(self, axis: int) -> Any:
        """This tensor with a new dimension of size 1."""
        return _primitive("ExpandDims")(self, axis)

    def expand_as(self, x: Tensor) -> Any:
        """This tensor, broadcast to the shape of x."""
        return _primitive("BroadcastTo", x.shape)(self)

    def transpose(self, *axes: Any) -> Any:
        """This tensor with its dimensions in the order `axes`, or reversed."""
        order = _listed(axes) if axes else None
        return _primitive("Transpose")(self, [*range(self.ndim)][::-1] if order is None else order)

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

    def clip(self, xmin: Any, xmax: Any, dtype: Any = None) -> Any:
        """The values limited to an interval, whose ends take this tensor's dtype or are None."""
        if xmin is None and xmax is None:
            raise ValueError("clip needs xmin, xmax or both.")
        x = self._combined("Maximum", xmin)._combined("Minimum", xmax)
        return x if dtype is None else x.astype(dtype)

    def _combined(self, name: str, other: Any) -> Any:
        """The primitive `name` of this tensor and `other`, if there is one, in this dtype."""
        if other is None:
            return self
        if not isinstance(other, Tensor):
            # A Python float stays one, so that a check in float64 does not see it rounded.
            plain = isinstance(other, int | float) and is_float(self._dtype)
            return _primitive(name)(self, other if plain else Tensor(other, self._dtype))
        return _primitive(name)(self, other.astype(self._dtype))

    def masked_fill(self, mask: Any, value: Any) -> Any:
        """This tensor with `value` where the mask holds."""
        return _primitive("MaskedFill")(self, mask, value)

    def _reduced(self, name: str, axis: Any, keep: bool) -> Any:
        keep = bool(keep) if keep in (0, 1) else keep
        return _primitive(name, keep)(self, () if axis is None else axis)

    def _extreme(self, name: str, axis: Any, keep: bool, initial: Any, where: Any) -> Any:
        x = self
        if where is not True:
            if initial is None:
                raise ValueError("A maximum or minimum with `where` needs an `initial` value.")
            mask = where if isinstance(where, Tensor) else Tensor(where)
            x = x.masked_fill(~mask, initial)
        return x._reduced(f"Reduce{name[:3]}", axis, keep)._combined(name, initial)

    def sum(
        self, axis: Any = None, dtype: Any = None, keepdims: bool = False, initial: Any = None
    ) -> Any:
        """The sum over `axis`, or over everything, in `dtype`. Booleans are counted in int32."""
        if dtype is None:
            dtype = INT32 if self._dtype == BOOL else self._dtype
        summed = self if dtype == self._dtype else self.astype(dtype)
        return summed._reduced("ReduceSum", axis, keepdims)._combined("Add", initial)

    def mean(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """The mean over `axis`, or over everything."""
        return self._reduced("ReduceMean", axis, keep_dims)

    def var(self, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        """The sum of squared deviations over `axis`, divided by their number less `ddof`."""
        centred = self - self.mean(axis, True)
        total = (centred * centred).sum(axis, None, keepdims)
        return total / (self.size // total.size - ddof)

    def std(self, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
        """The square root of `var`."""
        return _primitive("Sqrt")(self.var(axis, ddof, keepdims))

    def max(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        """The maximum over `axis`, or over everything, of `initial` and what `where` marks."""
        return self._extreme("Maximum", axis, keepdims, initial, where)

    def min(
        self, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        """The minimum over `axis`, or over everything, of `initial` and what `where` marks."""
        return self._extreme("Minimum", axis, keepdims, initial, where)

    def all(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """Whether all booleans over `axis`, or all there are, are true."""
        return self._reduced("ReduceAll", axis, keep_dims)

    def any(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """Whether any boolean over `axis`, or any at all, is true."""
        return self._reduced("ReduceAny", axis, keep_dims)

    def _along(self, axis: int | None) -> tuple[Any, int]:
        return (self.flatten(), 0) if axis is None else (self, axis)

    def argmax(self, axis: int | None = None) -> Any:
        """The index of the first maximum along `axis`, or in the flattened tensor."""
        x, axis = self._along(axis)
        return _primitive("Argmax", axis)(x)

    def argmin(self, axis: int | None = None) -> Any:
        """The index of the first minimum along `axis`, or in the flattened tensor."""
        x, axis = self._along(axis)
        return _primitive("Argmin", axis)(x)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Any:
        """The running sums along `axis`, or of the flattened tensor, converted to `dtype`.

        Booleans and integers of under 32 bits are summed in int32.
        """
        narrow = self._dtype.kind in "biu" and self._dtype.itemsize < 4
        sums = _primitive("CumSum")(*(self.astype(INT32) if narrow else self)._along(axis))
        return sums if dtype is None else sums.astype(dtype)
