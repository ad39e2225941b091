"""Operators that reorder, add, drop or repeat dimensions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.graph import Blocks, Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, Site, dimension, int_tuple
from simparallel.operators.reduce import ReduceSum, sum_to
from simparallel.operators.shape import Reshape, dimensions, one_int


class Transpose(Operator):
    """Dimension i of the result is dimension `input_perm[i]` of the input, and keeps its split."""

    input_perm: Shape = ()

    arguments = ("input_perm",)
    exact = True

    def __post_init__(self) -> None:
        self.normalise(input_perm=int_tuple(self.input_perm, "Transpose's input_perm"))

    def rule(self, x: Value) -> Rule:
        if len(self.input_perm) != x.ndim:
            raise ValueError(f"input_perm {self.input_perm} must name each of {x.ndim} dimensions")
        dims = letters(x.ndim)
        return Rule(f"{dims}->{''.join([dims[d] for d in dimensions(self.input_perm, x.ndim)])}")

    def reference(self, x: Array) -> Array:
        return x.transpose(self.input_perm)

    def kernel(self, x: Array, out: Array) -> None:
        kernels.strided.transpose(x, out, self.input_perm)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        order = dimensions(self.input_perm, x.ndim)
        return Transpose(tuple(map(order.index, range(x.ndim))))(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        left = list(range(len(shape)))
        return cls(tuple(left.pop(draw.integer(0, len(left) - 1)) for _ in shape)), [shape]


class _Relabelling(Operator):
    """Reshapes that, unlike Reshape, take a strategy."""

    exact = True

    def view(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return Reshape(x.shape)(dout)


class ExpandDims(_Relabelling):
    """Inserts a dimension of size 1."""

    axis: int = 0

    arguments = ("axis",)

    def __post_init__(self) -> None:
        self.normalise(axis=one_int(self.axis, "ExpandDims's axis"))

    def rule(self, x: Value) -> Rule:
        dims, axis = letters(x.ndim), dimension(self.axis, x.ndim + 1)
        return Rule(f"{dims}->{dims[:axis]}1{dims[axis:]}")

    def reference(self, x: Array) -> Array:
        return np.expand_dims(x, self.axis)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(-len(shape) - 1, len(shape))), [shape]


class Squeeze(_Relabelling):
    """Drops the dimensions `axis`, or all of size 1."""

    axis: Any = ()

    def __post_init__(self) -> None:
        self.normalise(axis=int_tuple(self.axis, "Squeeze's axis"))

    def rule(self, x: Value) -> Rule:
        dims, ones = letters(x.ndim), [dim for dim, size in enumerate(x.shape) if size == 1]
        axes = dimensions(self.axis, x.ndim) or ones
        for axis in axes:
            if axis not in ones:
                raise ValueError(f"dimension {axis} has size {x.shape[axis]}, not 1")
        kept = "".join([letter for dim, letter in enumerate(dims) if dim not in axes])
        return Rule(f"{dims}->{kept}", whole="".join([dims[axis] for axis in axes]))

    def reference(self, x: Array) -> Array:
        return x.squeeze(self.axis or None)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        axis = draw.integer(0, len(shape))
        return cls(draw.choice([axis, ()])), [(*shape[:axis], 1, *shape[axis:])]


class Flatten(_Relabelling):
    """Merges all dimensions but the first."""

    ndims = range(1, 5)

    def rule(self, x: Value) -> Rule:
        if not x.ndim:
            raise ValueError("it needs at least one dimension")
        return Reshape((x.shape[0], -1)).rule(x)

    def reference(self, x: Array) -> Array:
        return x.reshape(len(x), -1)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


class BroadcastTo(Operator):
    """Repeats the input to `shape`, in which -1 keeps the input's size."""

    shape: Shape

    exact = True

    def __post_init__(self) -> None:
        self.normalise(shape=int_tuple(self.shape, "BroadcastTo's shape"))

    def _resolved(self, source: Shape) -> Shape:
        added = len(self.shape) - len(source)
        matched = list(zip(source, self.shape[added:]))
        if added < 0 or any(size != 1 and target not in (size, -1) for size, target in matched):
            raise ValueError(f"it does not broadcast to {self.shape}")
        return (*self.shape[:added], *[size if goal == -1 else goal for size, goal in matched])

    def rule(self, x: Value) -> Rule:
        shape = self._resolved(x.shape)
        dims, ones = letters(len(shape)), letters(len(shape), 1)
        matched = enumerate(x.shape, len(shape) - x.ndim)
        source = "".join([(dims if size == shape[d] else ones)[d] for d, size in matched])
        whole = "".join([letter for letter in source if letter in ones])
        return Rule(f"{source}->{dims}", whole=whole, sizes=dict(zip(dims, shape)))

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self._resolved(x.shape))

    def kernel(self, x: Array, out: Array) -> None:
        kernels.strided.tile(x, out)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return sum_to(dout, x.shape)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        source = tuple(draw.choice([size, size, 1]) for size in shape)
        added = [draw.size() for _ in range(draw.integer(0, 1))]
        return cls((*added, *[draw.choice([size, size, -1]) for size in shape])), [source]


class Tile(Operator):
    """Repeats each dimension `multiples` times.

    Its strategy splits the multiples, or the input's dimension where the multiple is 1.
    """

    multiples: Shape = ()

    arguments = ("multiples",)
    exact = True
    ndims = range(4)

    def __post_init__(self) -> None:
        self.normalise(multiples=int_tuple(self.multiples, "Tile's multiples"))

    def _repeats(self, x: Value) -> list[tuple[int, int]]:
        """Each dimension's multiple and size."""
        added = len(self.multiples) - x.ndim
        if added < 0 or min(self.multiples, default=1) < 1:
            raise ValueError(f"multiples {self.multiples} needs a positive entry per dimension")
        return list(zip(self.multiples, (1,) * added + x.shape))

    def rule(self, x: Value) -> Rule:
        repeats = self._repeats(x)
        source, result, described = (list(letters(len(repeats))) for _ in range(3))
        sizes, tied, whole = {}, {}, ""
        alphabets = zip(*[letters(len(repeats), alphabet) for alphabet in range(3)])
        for dim, ((count, size), (old, new, factor)) in enumerate(zip(repeats, alphabets)):
            if count == 1:
                sizes[old] = size
                continue
            sizes[new], sizes[factor], tied[new] = count * size, count, Blocks(factor)
            result[dim], described[dim], whole = new, factor, whole + old
        order = "".join(described)
        text = f"{''.join(source[len(source) - x.ndim :])}->{''.join(result)}"
        return Rule(text, whole=whole, tied=tied, sizes=sizes, device_order=order, strategy=order)

    def reference(self, x: Array) -> Array:
        return np.tile(x, self.multiples)

    def kernel(self, x: Array, out: Array) -> None:
        kernels.strided.tile(x, out)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        shape: list[int] = []
        axes = []
        for count, size in self._repeats(x):
            if count > 1:
                axes.append(len(shape))
            shape += [n for n in (count, size) if n > 1]
        total = ReduceSum(False, axes)(Reshape(tuple(shape))(dout)) if axes else dout
        return Reshape(x.shape)(total)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        ndim = len(shape) + draw.integer(0, 1)
        multiples = [draw.choice([1, 2, 3, 4]) for _ in range(ndim)]
        if math.prod(multiples) > 16:
            multiples[1:-1] = [1] * (ndim - 2)
        return cls(tuple(multiples)), [shape]


class Diag(Operator):
    """The tensor whose element [i, i] is x[i], where i stands for all of x's indices."""

    exact = positional = True
    ndims = range(1, 3)

    def rule(self, x: Value) -> Rule:
        rows, columns = letters(x.ndim), letters(x.ndim, 1)
        return Rule(f"{rows}->{rows}{columns}", whole=columns, sizes=dict(zip(columns, x.shape)))

    def reference(self, x: Array) -> Array:
        return np.diag(x.ravel()).reshape(x.shape * 2)

    def kernel(self, x: Array, out: Array, at: Site) -> None:
        out.fill(0)
        kernels.strided.diagonal(out, x, at.offset(0), True)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return DiagPart()(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


class DiagPart(Operator):
    """The elements [i, i] of a tensor whose shape is one shape twice over."""

    exact = positional = True
    ndims = range(1, 3)

    def rule(self, x: Value) -> Rule:
        half = x.ndim // 2
        if x.shape[:half] != x.shape[half:]:
            raise ValueError("the two halves of its shape must be equal")
        rows, columns = letters(half), letters(half, 1)
        return Rule(f"{rows}{columns}->{rows}", whole=columns)

    def reference(self, x: Array) -> Array:
        shape = x.shape[: x.ndim // 2]
        return x.reshape(math.prod(shape), -1).diagonal().reshape(shape)

    def kernel(self, x: Array, out: Array, at: Site) -> None:
        kernels.strided.diagonal(x, out, at.offset(1), False)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return Diag()(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape * 2]
