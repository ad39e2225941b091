"""The operators from which adaptive optimizers, clipping and schedules are composed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import FLOAT64, INT32, DType, computable
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Domain, Draw, Operator, Sample, floats


class AdamDirection(Operator):
    """(weight, m, v, gradient, first, second, decay) to a direction, and the new m and v.

    The direction is `first * m / (sqrt(second * v) + eps) + decay * weight`, of the new moments.
    """

    beta1: float
    beta2: float
    eps: float
    nesterov: bool = False

    public = False
    roundings = 16

    def rule(self, weight: Value, *rest: Value) -> Rule:
        return Rule("X,X,X,X,,,->X,X,X".replace("X", letters(weight.ndim)))

    def dtypes(self, *inputs: Value) -> DType:
        return floats(*inputs, same=True)

    def reference(self, weight: Array, m: Array, v: Array, *rest: Array) -> tuple[Array, ...]:
        gradient, first, second, decay = rest
        m = self.beta1 * m + (1 - self.beta1) * gradient
        v = self.beta2 * v + (1 - self.beta2) * gradient**2
        ahead = self.beta1 * m + (1 - self.beta1) * gradient if self.nesterov else m
        return first * ahead / (np.sqrt(second * v) + self.eps) + decay * weight, m, v

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, ...]:
        return self.reference(*map(np.abs, inputs))

    def kernel(self, *operands: Array) -> None:
        betas = (self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2)
        numbers = np.array([*betas, self.eps, *operands[4:7]], operands[0].dtype)
        flat = [array.ravel() for array in (*operands[:4], *operands[7:])]
        kernels.adaptive.adam_direction(*flat, numbers, self.nesterov)


class SquareSum(Operator):
    """The sum of all squares, in at least float32.

    `per_tensor` marks the norm of a layer-wise optimizer, which MindSpore takes slice by slice.
    """

    per_tensor: bool = False

    public = False

    def rule(self, x: Value) -> Rule:
        dims = letters(x.ndim)
        return Rule(f"{dims}->", sum=dims)

    def dtypes(self, x: Value) -> DType:
        return computable(floats(x))

    def reference(self, x: Array) -> Any:
        return (x * x).sum()

    def kernel(self, x: Array, out: Array) -> None:
        with np.errstate(over="ignore"):
            out[...] = kernels.adaptive.square_sum(x.ravel())

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return x * (dout * 2)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


class ScheduleEnded(ValueError):
    """An update has no entry in the list of learning rates."""


class Scheduled(Operator):
    """The entry of `values` for a 0-d step number, counted from 0."""

    values: tuple[float, ...]

    public = False
    follows = exact = True

    def rule(self, step: Value) -> Rule:
        return Rule("->")

    def dtypes(self, step: Value) -> DType:
        return FLOAT64

    def reference(self, step: Array) -> float:
        if not 0 <= step < len(self.values):
            raise ScheduleEnded(
                f"The list of learning rates has {len(self.values)} entries, and none for update "
                f"{step + 1}."
            )
        return self.values[int(step)]

    def kernel(self, step: Array, out: Array) -> None:
        out[...] = self.reference(step)

    def domains(self, step: Value) -> Sequence[Domain | None]:
        return (Domain(0, len(self.values)),)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls((0.5, 0.25, 0.125)), [Spec((), INT32)]
