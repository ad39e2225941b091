"""Primitives that are answered while tracing, and add no operator of their own to the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from simparallel.dtypes import FLOAT32, INT32
from simparallel.frontend.primitive import Primitive, primitive_for
from simparallel.operators.shape import Fill
from simparallel.tracing.tensor import Tensor

__all__ = [
    "DType",
    "Depend",
    "Ones",
    "Partial",
    "Rank",
    "ScalarToArray",
    "ScalarToTensor",
    "Shape",
    "Size",
    "TupleToArray",
    "Zeros",
]


class _Query(Primitive):
    _answer: Callable[..., Any]

    def __init__(self) -> None:
        """It has no attributes."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(*args, **kwargs)

    def _read(self, x: Any, attribute: str) -> Any:
        if not hasattr(x, attribute):
            raise TypeError(f"{self.name} needs a tensor, not {type(x).__name__}.")
        return getattr(x, attribute)


class Shape(_Query):
    """A tensor's global shape."""

    def _answer(self, x: Tensor) -> Any:
        return self._read(x, "shape")


class DType(_Query):
    """A tensor's dtype."""

    def _answer(self, x: Tensor) -> Any:
        return self._read(x, "dtype")


class Rank(_Query):
    """A tensor's number of dimensions."""

    def _answer(self, x: Tensor) -> Any:
        return self._read(x, "ndim")


class Size(_Query):
    """A tensor's number of elements."""

    def _answer(self, x: Tensor) -> Any:
        return self._read(x, "size")


class Depend(_Query):
    """Its first argument. Writes happen in the order of the trace, so nothing need wait."""

    def _answer(self, value: Any, expr: Any) -> Any:
        return value


class Partial(_Query):
    """A function with its first arguments bound."""

    def _answer(self, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        return functools.partial(function, *args)


class Zeros(_Query):
    """Zeros of a shape and a dtype."""

    def _answer(self, shape: Any, dtype: Any) -> Any:
        return primitive_for(Fill)()(dtype, shape, 0)


class Ones(_Query):
    """Ones of a shape and a dtype."""

    def _answer(self, shape: Any, dtype: Any) -> Any:
        return primitive_for(Fill)()(dtype, shape, 1)


class ScalarToTensor(_Query):
    """A Python number as a 0-d tensor."""

    def _answer(self, x: float, dtype: Any = FLOAT32) -> Tensor:
        return Tensor(x, dtype)


class ScalarToArray(_Query):
    """A Python number as a 0-d tensor of int32 or float32."""

    def _answer(self, x: float) -> Tensor:
        return Tensor(x, INT32 if isinstance(x, int) else FLOAT32)


class TupleToArray(_Query):
    """A tuple of Python numbers as a tensor of int32 or float32."""

    def _answer(self, x: tuple[float, ...]) -> Tensor:
        if not isinstance(x, Iterable):
            raise TypeError(f"TupleToArray needs a tuple of numbers, not {type(x).__name__}.")
        return Tensor(x, INT32 if all(isinstance(item, int) for item in x) else FLOAT32)
