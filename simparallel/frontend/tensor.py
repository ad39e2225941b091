"""Tensor: an array, a recipe for one, or a value in the graph being traced."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from simparallel.errors import Unsupported, missing_name
from simparallel.frontend.tracer import Tracer, active
from simparallel.graph import Value
from simparallel.graph.dtypes import FLOAT32, FLOAT64, DType, checked
from simparallel.host.buffers import Array, frozen
from simparallel.operators.base import int_tuple


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _primitive(name)(*(operands[::-1] if reflected else operands))

    return method


def _primitive(name: str, *attributes: Any) -> Any:
    from simparallel.frontend import ops  # which needs this module first

    return getattr(ops, name)(*attributes)


class Tensor:
    """An immutable tensor of global shape.

    `Tensor(data, dtype)` copies its data; Python floats become float32. `Tensor(shape=, dtype=,
    init=)` allocates nothing until it is run.
    """

    __array_priority__ = 100
    _array: Array | None = None
    _draw: Callable[[], Array] | None = None
    _value: Value | None = None
    _tracer: Tracer | None = None
    _random = False

    def __init__(
        self, input_data: Any = None, dtype: Any = None, shape: Any = None, init: Any = None
    ) -> None:
        if (input_data is None) == (shape is None):
            raise TypeError("A Tensor needs either input_data, or shape and dtype.")
        if input_data is None:
            self._shape, self._dtype = int_tuple(shape, "shape"), checked(dtype or FLOAT32)
            if init is not None:
                self._draw, self._random = init.recipe(self._shape, self._dtype), init.random
            return
        array = np.array(input_data, None if dtype is None else checked(dtype), order="C")
        typed = dtype is not None or hasattr(input_data, "dtype")
        plain = FLOAT32 if array.dtype == FLOAT64 and not typed else checked(array.dtype)
        self._array = frozen(array.astype(plain, copy=False))
        self._shape, self._dtype = array.shape, plain

    @staticmethod
    def _traced(value: Value, tracer: Tracer) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._value, tensor._tracer = value, tracer
        tensor._shape, tensor._dtype = value.shape, value.dtype
        return tensor

    def _load(self) -> Array:
        """The data, which must not be written to."""
        if self._array is not None:
            return self._array
        if self._draw is not None:
            return self._draw()
        if self._value is not None:
            raise Unsupported(
                "A tensor's values cannot be read while its network is traced. Return it instead."
            )
        raise ValueError(
            f"This tensor has a shape, {self._shape}, but no data: it can only be planned."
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
        return np.array(self._load())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._load(), dtype) if copy else np.asarray(self._load(), dtype)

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
        return float(self._load().item())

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
        raise AttributeError(name) if name.startswith("_") else missing_name("Tensor", name)

    __neg__ = _operator("Neg")
    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("RealDiv"), _operator("RealDiv", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)

    def astype(self, dtype: Any) -> Any:
        """This tensor in another dtype."""
        return _primitive("Cast")(self, dtype)

    def reshape(self, *shape: Any) -> Any:
        """This tensor in another shape."""
        return _primitive("Reshape")(self, shape[0] if len(shape) == 1 else shape)

    view = reshape

    def sum(self, axis: Any = None, keepdims: bool = False) -> Any:
        """The sum over `axis`, or over everything."""
        return _primitive("ReduceSum", keepdims)(self, () if axis is None else axis)

    def mean(self, axis: Any = (), keep_dims: bool = False) -> Any:
        """The mean over `axis`, or over everything."""
        return _primitive("ReduceMean", keep_dims)(self, () if axis is None else axis)
