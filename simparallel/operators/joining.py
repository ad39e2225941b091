"""Joining tensors along an axis, and taking one apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, Window, letters
from simparallel.graph.rule import nth_letter
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, dimension
from simparallel.operators.shape import filled, one_int
from simparallel.operators.slicing import Cut, along


class _Axial(Operator):
    """The family of operators between one whole and its parts along `axis`."""

    axis: int = 0

    exact = True
    ndims = range(1, 5)

    def __post_init__(self) -> None:
        self.normalise(axis=one_int(self.axis, f"{type(self).__name__}'s axis"))

    def around(self, ndim: int) -> tuple[str, str]:
        """The letters of the whole's dimensions before and after the axis."""
        dims, axis = letters(ndim), dimension(self.axis, ndim)
        return dims[:axis], dims[axis + 1 :]

    def cut(self, whole: Value, picks: Sequence[range | int]) -> list[Value]:
        return [Cut(along(whole.shape, self.axis % whole.ndim, pick))(whole) for pick in picks]


class _Joining(_Axial):
    """The operators that join any number of tensors of one dtype."""

    positional = True

    def places(self, shapes: Sequence[Shape]) -> Sequence[range | int]:
        """Where each input lies along the axis of the result."""
        return range(len(shapes))

    def dtypes(self, *inputs: Value) -> DType:
        if len({x.dtype for x in inputs}) > 1:
            raise TypeError("its inputs must have one dtype; Cast some of them")
        return inputs[0].dtype

    def kernel(self, *operands: Any) -> None:
        *inputs, out, at = operands
        shape, offset, axis = at.shape(len(inputs)), at.offset(len(inputs)), self.axis % out.ndim
        for index, place in enumerate(self.places([at.shape(i) for i in range(len(inputs))])):
            picks = along(shape, axis, place)
            kernels.strided.paste(out, inputs[index], picks, offset, at.offset(index))

    def gradient(self, *values: Value) -> list[Value]:
        return self.cut(values[-1], self.places([x.shape for x in values[:-2]]))


class Concat(_Joining):
    """Joins a sequence of tensors along one of their dimensions."""

    def places(self, shapes: Sequence[Shape]) -> list[range]:
        places, start = [], 0
        for shape in shapes:
            places.append(range(start, start := start + shape[dimension(self.axis, len(shape))]))
        return places

    def rule(self, *inputs: Value) -> Rule:
        before, after = self.around(inputs[0].ndim)
        places = self.places([x.shape for x in inputs])
        tied = {nth_letter(i): Window("z", 1, -x.start, -x.start) for i, x in enumerate(places)}
        operands = ",".join([before + letter + after for letter in tied])
        return Rule(f"{operands}->{before}z{after}", tied=tied, sizes={"z": places[-1].stop})

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        axis = draw.integer(0, len(shape) - 1)
        sizes = [draw.size() for _ in range(draw.integer(0, 2))]
        others = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
        return cls(draw.choice([axis, axis - len(shape)])), [shape, *others]


class Stack(_Joining):
    """Joins a sequence of tensors of one shape along a new dimension."""

    ndims = range(4)

    def rule(self, *inputs: Value) -> Rule:
        before, after = self.around(inputs[0].ndim + 1)
        operands = ",".join([before + after] * len(inputs))
        return Rule(f"{operands}->{before}z{after}", whole="z", sizes={"z": len(inputs)})

    def reference(self, *inputs: Array) -> Array:
        return np.stack(inputs, self.axis)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(-len(shape) - 1, len(shape))), [shape] * draw.integer(1, 3)


def _with_zeros(values: Sequence[Any]) -> list[Value]:
    """The upstream gradients in (*outputs, *gradients), with zeros for those that are None."""
    count = len(values) // 2
    return [dout or filled(out, 0) for out, dout in zip(values, values[count:])]


class Split(_Axial):
    """Cuts a dimension into `output_num` equal parts."""

    output_num: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if one_int(self.output_num, "Split's output_num") < 1:
            raise ValueError(f"Split's output_num must be positive, not {self.output_num}.")

    def rule(self, x: Value) -> Rule:
        (before, after), count = self.around(x.ndim), self.output_num
        size, rest = divmod(x.shape[self.axis], count)
        if rest:
            raise ValueError(f"{count} does not divide its {x.shape[self.axis]} along the axis")
        results = ",".join([f"{before}y{after}"] * count)
        tied = {"z": Window("y", 1, 0, size * (count - 1))}
        return Rule(f"{before}z{after}->{results}", tied=tied, sizes={"y": size})

    def reference(self, x: Array) -> list[Array]:
        return np.split(x, self.output_num, self.axis)

    def expand(self, x: Value) -> list[Value]:
        size = x.shape[self.axis] // self.output_num
        return self.cut(x, [range(i * size, (i + 1) * size) for i in range(self.output_num)])

    def gradient(self, x: Value, *rest: Value | None) -> Value:
        return Concat(self.axis)(*_with_zeros(rest))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        axis = draw.integer(-len(shape), len(shape) - 1)
        return cls(axis, draw.choice([n for n in (2, 3, 4, 1) if shape[axis] % n == 0])), [shape]


class Unstack(_Axial):
    """One tensor for each index of a dimension."""

    def rule(self, x: Value) -> Rule:
        before, after = self.around(x.ndim)
        results = ",".join([before + after] * x.shape[self.axis])
        return Rule(f"{before}z{after}->{results}", coupled="z")

    def reference(self, x: Array) -> list[Array]:
        return list(np.moveaxis(x, self.axis, 0))

    def expand(self, x: Value) -> list[Value]:
        return self.cut(x, range(x.shape[self.axis]))

    def gradient(self, x: Value, *rest: Value | None) -> Value:
        return Stack(self.axis)(*_with_zeros(rest))

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.integer(-len(shape), len(shape) - 1)), [shape]
