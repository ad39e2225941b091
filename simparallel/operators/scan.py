"""Running sums and products, and the product of all. Their gradients hold where x has zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, Window, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.arithmetic import Indicator
from simparallel.operators.base import (
    Domain,
    Draw,
    Operator,
    Sample,
    Site,
    dimension,
    fold,
    int_tuple,
)
from simparallel.operators.logic import Equal, where
from simparallel.operators.reduce import ReduceSum, _Reduction, plus
from simparallel.operators.shape import require_flags

# The logarithms of these average 0, so that a long product neither vanishes nor overflows.
_FACTORS = (Domain(0.5, 1.6),)


def times(a: Any, b: Any) -> Any:
    return a * b


def _product_terms(product: Callable[[Array], Array], x: Array, out: Array) -> Array:
    """A partial product that underflows loses digits, which the remaining factors magnify."""
    if x.dtype.kind != "f":
        return out
    stored = next(t for t in (np.float32, np.float64) if np.array_equal(x.astype(t), x, True))
    return np.abs(out) + np.finfo(stored).tiny * product(np.maximum(np.abs(x), 1))


class _Scan(Operator):
    """A rank that holds part of the axis fetches all that comes before it, as a halo."""

    exclusive: bool = False
    reverse: bool = False
    axis: int = 0

    arguments = ("axis",)
    positional = True
    ndims = range(1, 5)
    ufunc: ClassVar[np.ufunc]
    scalar: ClassVar[Any]

    def __post_init__(self) -> None:
        int_tuple((self.axis,), f"{type(self).__name__}'s axis")
        require_flags(self, "exclusive", "reverse")

    def rule(self, x: Value) -> Rule:
        dims, axis = letters(x.ndim), dimension(self.axis, x.ndim)
        letter, size = dims[axis], x.shape[axis]
        window = Window(letter, 1, 0, size) if self.reverse else Window(letter, 1, -size, 0)
        return Rule(
            f"{dims.replace(letter, 'z')}->{dims}",
            sum="z",
            tied={"z": window},
            sizes={letter: size},
        )

    def dtypes(self, x: Value) -> DType:
        if x.dtype.kind == "b":
            raise TypeError("it needs numbers; Cast the booleans")
        return x.dtype

    def reference(self, x: Array) -> Array:
        order = slice(None, None, -1 if self.reverse else 1)
        x = np.moveaxis(x, self.axis, 0)[order]
        if self.exclusive:
            x = np.concatenate([np.full_like(x[:1], self.ufunc.identity), x[:-1]])
        return np.moveaxis(self.ufunc.accumulate(x)[order], 0, self.axis)

    def kernel(self, x: Array, out: Array, at: Site) -> None:
        axis = self.axis % x.ndim
        source, target = fold(x, axis, axis + 1), fold(out, axis, axis + 1)
        first = at.offset(1)[axis] - at.offset(0)[axis]
        kernels.scan.scan(
            self.scalar, self.ufunc.identity, source, target, first, self.exclusive, self.reverse
        )

    def backwards(self, x: Value) -> Value:
        """For each element, the sum over the results that it is part of."""
        result: Value = CumSum(self.exclusive, not self.reverse, self.axis)(x)
        return result

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        flags = draw.choice([False, True]), draw.choice([False, True])
        return cls(*flags, draw.integer(-1, len(shape) - 1)), [shape]


class CumSum(_Scan):
    """The running sum along `axis`. With `exclusive`, an element is left out of its own."""

    linear = True
    ufunc, scalar = np.add, staticmethod(plus)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return self.backwards(dout)


class CumProd(_Scan):
    """The running product along `axis`. With `exclusive`, an element is left out of its own."""

    ufunc, scalar = np.multiply, staticmethod(times)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        # The first zero of a line gets the products without it. Those after it get nothing.
        zero = Indicator()(x, 0)
        first = zero * Indicator()(CumSum(False, self.reverse, self.axis)(zero), 1)
        at_first = self.backwards(self(x + first) * dout)
        return where(Equal()(first, 1), at_first, self.backwards(out * dout) / (x + zero))

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return _product_terms(self.reference, inputs[0], outputs[0])

    def domains(self, x: Value) -> Sequence[Domain | None]:
        return _FACTORS


class ReduceProd(_Reduction):
    """Product. Splitting a reduced dimension leaves each rank a partial product."""

    reduction = "prod"

    def reference(self, x: Array) -> Array:
        return x.prod(self.axes(x.ndim), keepdims=self.keep_dims)

    def kernel(self, x: Array, out: Array) -> None:
        kernels.loops.reduce(times, x, out, self.kept(x.shape), 1)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        # The product of the other elements is 0 unless this one is the only zero, or there is none.
        zero = Indicator()(x, 0)
        zeros = self.spread(ReduceSum(self.keep_dims, self.axis)(zero), x)
        nonzero = x + zero
        return where(Equal()(zeros, zero), self.spread(dout * self(nonzero), x) / nonzero, 0)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return _product_terms(self.reference, inputs[0], outputs[0])

    def domains(self, x: Value) -> Sequence[Domain | None]:
        return _FACTORS
