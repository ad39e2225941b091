"""Batched matrix products, contractions over any dimensions, and distances between rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.arithmetic import Abs, Indicator, Sign, Sqrt
from simparallel.operators.base import Draw, Operator, Sample, dimension, floats, int_tuple
from simparallel.operators.division import DivNoNan, Pow
from simparallel.operators.logic import Greater, where
from simparallel.operators.matmul import MatMul, product_dtype
from simparallel.operators.pointwise import broadcastable, broadcasting, real, widest
from simparallel.operators.reduce import ReduceMax, ReduceSum, Spread
from simparallel.operators.shape import Cast


class Contract(Operator):
    """An einsum of two tensors. "1" marks a dimension of size 1; no letter is alone."""

    text: str

    public = False
    linear = True

    def rule(self, a: Value, b: Value) -> Rule:
        left, _, out = _operands(self.text)
        return Rule(self.text, sum="".join([d for d in left if d not in out and d != "1"]))

    def dtypes(self, a: Value, b: Value) -> DType:
        return product_dtype(a, b)

    def reference(self, a: Array, b: Array) -> Array:
        left, right, out = _operands(self.text)
        found = np.einsum(
            self.text.replace("1", ""),
            a.squeeze(_ones(left)),
            b.squeeze(_ones(right)),
            optimize=True,
        )
        return np.expand_dims(found, _ones(out))

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        kernels.contract.contract(self.text, a, b, out)

    def gradient(self, a: Value, b: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        left, right, result = _operands(self.text)
        da = Contract(f"{result},{right}->{left}")(dout, b)
        return da, Contract(f"{left},{result}->{right}")(a, dout)


def _operands(text: str) -> list[str]:
    return text.replace("->", ",").split(",")


def _ones(dims: str) -> Shape:
    return tuple([dim for dim, letter in enumerate(dims) if letter == "1"])


class BatchMatMul(MatMul):
    """A matrix product for each index of the leading dimensions, which broadcast."""

    ndims = range(3, 5)

    def text(self, a: Shape, b: Shape) -> str:
        left, right, batch = _operands(broadcasting(a[:-2], b[:-2]).upper())
        left += "km" if self.transpose_a else "mk"
        right += "nk" if self.transpose_b else "kn"
        return f"{left},{right}->{batch}mn"

    def rule(self, a: Value, b: Value) -> Rule:
        if a.ndim < 3 or b.ndim < 2:
            raise ValueError("its inputs must have at least 3 and 2 dimensions")
        order = letters(max(a.ndim, b.ndim) - 2, 1) + "mkn"
        return Rule(self.text(a.shape, b.shape), sum="k", device_order=order)

    def reference(self, a: Array, b: Array) -> Array:
        return (a.swapaxes(-1, -2) if self.transpose_a else a) @ (
            b.swapaxes(-1, -2) if self.transpose_b else b
        )

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        if out.size:
            kernels.contract.contract(self.text(a.shape, b.shape), a, b, out)

    def gradient(self, a: Value, b: Value, out: Value, dout: Value) -> tuple[Value | None, ...]:
        if a.shape[:-2] == b.shape[:-2]:
            return super().gradient(a, b, out, dout)
        return Contract(self.text(a.shape, b.shape)).gradient(a, b, out, dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        ta, tb = draw.choice([False, True]), draw.choice([False, True])
        k, n = shape[-2 if ta else -1], draw.size()
        return cls(ta, tb), [shape, broadcastable(draw, shape[:-2]) + ((n, k) if tb else (k, n))]


class TensorDot(Operator):
    """Sums products over `axes`: a count of trailing and leading dimensions, or two lists."""

    axes: Any = 2

    linear = True
    ndims = range(1, 4)

    def __post_init__(self) -> None:
        if isinstance(self.axes, tuple | list) and len(self.axes) == 2:
            left, right = (int_tuple(axes, "TensorDot's axes") for axes in self.axes)
        elif type(self.axes) is int and self.axes >= 0:
            left, right = tuple(range(-self.axes, 0)), tuple(range(self.axes))
        else:
            raise TypeError(f"TensorDot's axes must be a count or two lists, not {self.axes!r}.")
        if len(left) != len(right):
            raise ValueError(f"TensorDot's axes {self.axes} must name as many of each input.")
        self.normalise(axes=(left, right))

    def contraction(self, a: Value | Array, b: Value | Array) -> Contract:
        left, right = letters(a.ndim), letters(b.ndim, 1)
        mine = [left[dimension(axis, a.ndim)] for axis in self.axes[0]]
        theirs = [right[dimension(axis, b.ndim)] for axis in self.axes[1]]
        if len({*mine, *theirs}) < 2 * len(mine):
            raise ValueError(f"axes {self.axes} name a dimension twice")
        out = "".join([letter for letter in left + right if letter not in mine + theirs])
        shared = dict(zip(theirs, mine))
        return Contract(f"{left},{''.join([shared.get(d, d) for d in right])}->{out}")

    def rule(self, a: Value, b: Value) -> Rule:
        return self.contraction(a, b).rule(a, b)

    def dtypes(self, a: Value, b: Value) -> DType:
        return product_dtype(a, b)

    def reference(self, a: Array, b: Array) -> Array:
        return np.tensordot(a, b, self.axes)

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        self.contraction(a, b).kernel(a, b, out)

    def gradient(self, a: Value, b: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        return self.contraction(a, b).gradient(a, b, out, dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        left = [dim for dim in range(len(shape)) if draw.choice([True, False])]
        other: list[int | None] = [None]
        for dim in left:
            other.insert(draw.integer(0, len(other)), dim)
        sizes = tuple(draw.size() if dim is None else shape[dim] for dim in other)
        return cls((left, [other.index(dim) for dim in left])), [shape, sizes]


class Cdist(Operator):
    """The p-norm distance between each row of x and each row of y, with or without a batch."""

    p: float = 2.0

    roundings = 24
    ndims = range(2, 4)

    def __post_init__(self) -> None:
        self.normalise(p=real(self.p, "Cdist's p"))

    def rule(self, x: Value, y: Value) -> Rule:
        batch = "b" if x.ndim > 2 else ""
        return Rule(f"{batch}pm,{batch}rm->{batch}pr", coupled="m", device_order=f"{batch}prm")

    def dtypes(self, x: Value, y: Value) -> DType:
        return floats(x, y, same=True)

    def reference(self, x: Array, y: Array) -> Array:
        return np.linalg.norm(x[..., None, :] - y[..., None, :, :], self.p, -1)

    def differences(self, x: Value, y: Value) -> Value:
        shape, last = (*x.shape[:-1], *y.shape[-2:]), x.ndim
        return Spread(shape, (last - 1,), False)(widest(x)) - Spread(shape, (last - 2,), False)(
            widest(y)
        )

    def expand(self, x: Value, y: Value) -> Value:
        gaps, total = Abs()(self.differences(x, y)), ReduceSum(False, -1)
        if self.p == 2:
            norm = Sqrt()(total(gaps * gaps))
        elif self.p == math.inf:
            norm = ReduceMax(False, -1)(gaps)
        elif self.p == 0:
            norm = total(1 - Indicator()(gaps, 0))
        else:
            norm = Pow()(total(Pow()(gaps, self.p)), 1 / self.p)
        return Cast(x.dtype)(norm)

    def gradient(self, x: Value, y: Value, out: Value, dout: Value) -> tuple[Value | None, ...]:
        if self.p == 0:
            return None, None
        differences = self.differences(x, y)
        gaps, spread = Abs()(differences), Spread(differences.shape, (x.ndim,), False)
        if self.p == math.inf:
            winners = Indicator()(gaps, ReduceMax(True, -1)(gaps))
            share = winners / ReduceSum(True, -1)(winners)
        else:
            share = where(Greater()(gaps, 0), Pow()(DivNoNan()(gaps, spread(out)), self.p - 1), 0)
        slopes = Sign()(differences) * share * spread(dout)
        return ReduceSum(False, -2)(slopes), -ReduceSum(False, -3)(slopes)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # The root magnifies the sum's error by 1 / p, and its exponent's by the logarithm.
        (out,) = outputs
        return out * (max(1, 1 / (self.p or 1)) + np.abs(np.log(np.maximum(out, 1e-300))))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        p = draw.choice([2.0, 1.0, 3.0, math.inf])
        return cls(p), [shape, (*shape[:-2], draw.size(), shape[-1])]
