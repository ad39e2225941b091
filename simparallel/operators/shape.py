"""Operators that make tensors, or relabel their elements."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import FLOAT32, FLOAT64, DType, checked, is_float
from simparallel.graph import Blocks, Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, dimension, int_tuple


def unchanged(x: Any) -> Any:
    """The scalar function of kernels that only copy or convert."""
    return x


def one_int(value: Any, what: str) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{what} must be an int, not {value!r}.")
    return int(value)


def require_flags(op: Operator, *names: str) -> None:
    """Refuse other things than booleans, such as an axis in the place of `keep_dims`."""
    for name in names:
        if not isinstance(value := getattr(op, name), (bool, np.bool_)):
            raise TypeError(f"{type(op).__name__}'s {name} must be True or False, not {value!r}.")


def dimensions(axes: Shape, ndim: int) -> Shape:
    """Distinct and possibly negative axes as indices from the left."""
    found = tuple([dimension(axis, ndim) for axis in axes])
    if len(set(found)) < len(found):
        raise ValueError(f"{axes} names a dimension twice")
    return found


def same_shape(x: Value, inputs: int = 1, outputs: int = 1) -> Rule:
    return Rule(_alike(x.ndim, inputs, outputs))


@lru_cache(maxsize=256)
def _alike(ndim: int, inputs: int, outputs: int) -> str:
    dims = letters(ndim)
    return f"{','.join([dims] * inputs)}->{','.join([dims] * outputs)}"


class Fill(Operator):
    """A tensor with one value everywhere. Python numbers in a graph are 0-d Fills."""

    type: Any = FLOAT32
    shape: Shape = ()
    value: float = 0

    arguments = ("type", "shape", "value")
    follows = True

    def __post_init__(self) -> None:
        if not isinstance(self.value, int | float | np.number | np.bool_):
            raise TypeError(f"Fill's value must be a number, not {self.value!r}.")
        self.normalise(type=checked(self.type), shape=int_tuple(self.shape, "Fill's shape"))

    def rule(self) -> Rule:
        dims = letters(len(self.shape))
        return Rule(f"*->{dims}", sizes=dict(zip(dims, self.shape)))

    def dtypes(self) -> DType:
        return checked(self.type)

    def reference(self) -> Array:
        return np.full(self.shape, self.value, FLOAT64 if is_float(self.type) else self.type)

    def kernel(self, out: Array) -> None:
        out.fill(self.value)


def filled(like: Value, value: float) -> Value:
    """A constant with the shape, dtype and layout of another value."""
    result: Value = Fill(like.dtype, like.shape, value)()
    result.like = like
    return result


class Identity(Operator):
    """Its input, as a value of its own."""

    follows = exact = True

    def rule(self, x: Value) -> Rule:
        return same_shape(x)

    def reference(self, x: Array) -> Array:
        return x

    def view(self, x: Array, shape: Shape) -> Array:
        return x

    def gradient(self, x: Value, out: Value, dout: Value) -> Value | None:
        return dout

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


class StopGradient(Identity):
    """Its input, through which no gradient flows."""

    conventional = (0,)

    def gradient(self, x: Value, out: Value, dout: Value) -> None:
        return None


class Cast(Operator):
    """Conversion to another dtype. Layouts pass through it."""

    type: Any = FLOAT32

    arguments = ("type",)
    follows = additive = True

    def __post_init__(self) -> None:
        self.normalise(type=checked(self.type))

    def __call__(self, *inputs: Any) -> Any:
        return inputs[0] if inputs[0].dtype == self.type else super().__call__(*inputs)

    def rule(self, x: Value) -> Rule:
        return same_shape(x)

    def dtypes(self, x: Value) -> DType:
        return checked(self.type)

    def reference(self, x: Array) -> Array:
        return x.astype(FLOAT64 if is_float(self.type) else self.type)

    def kernel(self, x: Array, out: Array) -> None:
        kernels.loops.apply(unchanged, x, out)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return Cast(x.dtype)(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.choice([FLOAT64, FLOAT32])), [shape]


class Reshape(Operator):
    """The same elements in another shape. A split survives on the leading dimension of a run."""

    shape: Shape = ()

    arguments = ("shape",)
    attributes = ("skip_redistribution",)
    follows = exact = True

    def __post_init__(self) -> None:
        self.normalise(shape=int_tuple(self.shape, "Reshape's shape"))

    def __call__(self, *inputs: Any) -> Any:
        # MindSpore deletes a Reshape that changes nothing, along with its strategy.
        (x,) = inputs
        return x if self._resolved(x.shape) == x.shape else super().__call__(x)

    def _resolved(self, source: Shape) -> Shape:
        rest = -math.prod(self.shape)
        if self.shape.count(-1) != 1 or rest < 1:
            return self.shape
        return tuple([math.prod(source) // rest if size == -1 else size for size in self.shape])

    def rule(self, x: Value) -> Rule:
        shape = self._resolved(x.shape)
        if math.prod(shape) != math.prod(x.shape) or min(shape, default=1) < 1:
            raise ValueError(f"{math.prod(x.shape)} elements do not fill the shape {self.shape}")
        before, after = list(letters(x.ndim)), list(letters(len(shape), 1))
        sizes, tied, free = dict(zip(after, shape)), {}, ""
        for factor, (i, j) in zip(letters(x.ndim, 2), _leading_dims(x.shape, shape)):
            free += before[i] + after[j]
            if x.shape[i] == shape[j]:
                after[j] = before[i]
            else:
                sizes[factor] = math.gcd(x.shape[i], shape[j])
                tied[before[i]] = tied[after[j]] = Blocks(factor)
        whole = "".join(letter for letter in before + after if letter not in free)
        return Rule(f"{''.join(before)}->{''.join(after)}", whole=whole, tied=tied, sizes=sizes)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def view(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return Reshape(x.shape)(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        sizes, rest = [], math.prod(shape)
        for _ in range(draw.integer(0, 3)):
            sizes.append(draw.choice([d for d in range(min(rest, 64), 0, -1) if rest % d == 0]))
            rest //= sizes[-1]
        return cls((*sizes, rest)), [shape]


def _leading_dims(before: Shape, after: Shape) -> Iterator[tuple[int, int]]:
    """The pairs of dimensions, longer than 1, before which both shapes hold as many elements."""
    starts = {math.prod(after[:j]): j for j, size in enumerate(after) if size > 1}
    for i, size in enumerate(before):
        if size > 1 and (j := starts.get(math.prod(before[:i]))) is not None:
            yield i, j
