"""Sums of many terms, and the micro-batches whose results they add up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, Site, in_turn
from simparallel.operators.reduce import plus


class Accumulate(Operator):
    """The sum of tensors of one shape and dtype. The planner may add them in any grouping."""

    public = False
    follows = linear = additive = True

    def rule(self, *terms: Value) -> Rule:
        dims = letters(terms[0].ndim)
        return Rule(f"{','.join([dims] * len(terms))}->{dims}", sum="z", sizes={"z": len(terms)})

    def reference(self, *terms: Array) -> Any:
        return sum(terms[1:], terms[0])

    def _in_turn(self, picks: Array, first: Array, second: Array, *rest: Array) -> None:
        *others, out = rest
        kernels.loops.apply_in_turn(plus, picks, first, second, out)
        for operand, term in enumerate(others, 2):
            pairs = np.stack([np.arange(len(picks)), picks[:, operand]], 1)
            kernels.loops.apply_in_turn(plus, pairs, out, term, out)

    @in_turn(_in_turn)
    def kernel(self, first: Array, second: Array, *rest: Array) -> None:
        *others, out = rest
        kernels.loops.apply(plus, first, second, out)
        for term in others:
            kernels.loops.apply(plus, out, term, out)

    def gradient(self, *values: Value) -> list[Value]:
        return [values[-1]] * (len(values) - 2)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape] * draw.integer(2, 4)


def total(terms: Sequence[Value]) -> Value:
    """The sum of one term or more."""
    result: Value = terms[0] if len(terms) == 1 else Accumulate()(*terms)
    return result


class MicroBatch(Operator):
    """Part `index` of `count` equal parts of dimension 0."""

    index: int
    count: int

    public = False
    follows = exact = positional = True
    ndims = range(1, 4)

    def rule(self, x: Value) -> Rule:
        if not x.ndim or x.shape[0] % self.count:
            raise ValueError(f"its dimension 0 does not divide into {self.count} micro-batches")
        dims = letters(x.ndim)
        return Rule(f"{dims}->z{dims[1:]}", whole="a", sizes={"z": x.shape[0] // self.count})

    def reference(self, x: Array) -> Array:
        return np.split(x, self.count)[self.index]

    def kernel(self, x: Array, out: Array, at: Site) -> None:
        start = self.index * at.shape(1)[0] + at.offset(1)[0]
        out[...] = x[start : start + len(out)]

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return MicroBatchGrad(self.index, self.count)(dout)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        count = draw.integer(1, 3)
        return cls(draw.integer(0, count - 1), count), [(shape[0] * count, *shape[1:])]


class MicroBatchGrad(Operator):
    """Its input as part `index` of `count` along dimension 0, with zeros in the other parts."""

    index: int
    count: int

    public = False
    exact = True

    def rule(self, part: Value) -> Rule:
        dims = letters(part.ndim)
        return Rule(f"{dims}->z{dims[1:]}", whole="az", sizes={"z": part.shape[0] * self.count})

    def reference(self, part: Array) -> Array:
        zeros = np.zeros_like(part)
        return np.concatenate([part if i == self.index else zeros for i in range(self.count)])

    def kernel(self, part: Array, out: Array) -> None:
        out.fill(0)
        out[self.index * len(part) :][: len(part)] = part

    def gradient(self, part: Value, out: Value, dout: Value) -> Value:
        return MicroBatch(self.index, self.count)(dout)
