"""Operators that write parameters, and the scaling of their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, floats, in_turn
from simparallel.operators.pointwise import promoted
from simparallel.operators.shape import Cast, same_shape


def _two(op: Operator, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(inputs) != 2 or not isinstance(inputs[0], Value):
        raise TypeError(f"{type(op).__name__} takes the tensor to write to, and then a value.")
    return inputs


class Assign(Operator):
    """Writes a value to a parameter, and returns it. No gradient flows through the write."""

    writes: ClassVar[dict[int, int]] = {0: 0}
    follows = exact = promotes = True
    conventional = (0, 1)

    def __call__(self, *inputs: Any) -> Any:
        variable, value = _two(self, inputs)
        if not isinstance(value, Value):
            value = promoted(inputs)[1]
        return super().__call__(variable, Cast(variable.dtype)(value))

    def rule(self, variable: Value, value: Value) -> Rule:
        return same_shape(variable, inputs=2)

    def reference(self, variable: Array, value: Array) -> Array:
        return value

    def view(self, variable: Array, value: Array, shape: Shape) -> Array:
        return value

    def gradient(self, *values: Value) -> tuple[None, None]:
        return None, None

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, shape]


class AssignAdd(Operator):
    """Adds a value to a parameter, and returns the sum. No gradient flows through the write."""

    writes: ClassVar[dict[int, int]] = {0: 0}
    follows = promotes = additive = True
    conventional = (0, 1)
    sign: ClassVar[int] = 1

    def __call__(self, *inputs: Any) -> Any:
        variable, _ = _two(self, inputs)
        return super().__call__(variable, Cast(variable.dtype)(promoted(inputs)[1]))

    def rule(self, variable: Value, value: Value) -> Rule:
        dims = letters(variable.ndim)
        one = math.prod(value.shape) == 1 and value.ndim <= variable.ndim
        return Rule(f"{dims},{'1' * value.ndim if one else dims}->{dims}")

    def reference(self, variable: Array, value: Array) -> Array:
        return variable + value if self.sign > 0 else variable - value

    def expand(self, variable: Value, value: Value) -> Value:
        return variable + value if self.sign > 0 else variable - value

    def gradient(self, *values: Value) -> tuple[None, None]:
        return None, None

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, draw.choice([shape, ()])]


class AssignSub(AssignAdd):
    """Subtracts a value from a parameter, and returns the difference."""

    sign = -1


class ApplyMomentum(Operator):
    """(weight, velocity, rate, gradient, momentum) to the new weight and velocity.

    The step is `gradient * gradient_scale + weight_decay * weight`.
    """

    use_nesterov: bool = False
    use_locking: bool = False
    gradient_scale: float = 1.0
    weight_decay: float = 0.0

    writes: ClassVar[dict[int, int]] = {0: 0, 1: 1}
    visible = 1
    additive = True
    roundings = 12

    def rule(self, weight: Value, *rest: Value) -> Rule:
        if len(rest) != 4:
            raise ValueError("it takes 5 tensors")
        dims, rate, momentum = letters(weight.ndim), "1" * rest[1].ndim, "1" * rest[3].ndim
        return Rule(f"{dims},{dims},{rate},{dims},{momentum}->{dims},{dims}")

    def dtypes(self, weight: Value, velocity: Value, *rest: Value) -> DType:
        floats(*rest)
        return floats(weight, velocity, same=True)

    def reference(
        self, weight: Array, velocity: Array, rate: Array, gradient: Array, momentum: Array
    ) -> tuple[Array, Array]:
        return self._updated(weight, velocity, rate.item(), gradient, momentum.item())

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, Array]:
        weight, velocity, rate, gradient, momentum = inputs
        return self._updated(
            abs(weight), abs(velocity), -abs(rate.item()), abs(gradient), abs(momentum.item())
        )

    def _updated(
        self, weight: Array, velocity: Array, rate: float, gradient: Array, keep: float
    ) -> tuple[Array, Array]:
        step = gradient if self.gradient_scale == 1 else gradient * self.gradient_scale
        if self.weight_decay:
            step = step + self.weight_decay * weight
        velocity = keep * velocity
        velocity += step
        change = -rate * (step + keep * velocity if self.use_nesterov else velocity)
        change += weight
        return change, velocity

    def _in_turn(self, picks: Array, *stacks: Array) -> None:
        numbers = float(self.gradient_scale), float(self.weight_decay), bool(self.use_nesterov)
        kernels.update.momentum_in_turn(picks, *map(np.ndarray.ravel, stacks), *numbers)

    @in_turn(_in_turn)
    def kernel(self, *operands: Array) -> None:
        self._in_turn(kernels.jit.ALONE, *operands)


class MeanOverCopies(Operator):
    """(gradient, copies): the gradient over the number of ranks that hold each slice of it.

    This is `gradients_mean=True`. `copies` is an integer leaf, whose value the plan supplies.
    """

    public = False
    additive = True

    def rule(self, gradient: Value, copies: Value) -> Rule:
        dims = letters(gradient.ndim)
        return Rule(f"{dims},->{dims}")

    def reference(self, gradient: Array, copies: Array) -> Array:
        return gradient / copies

    def expand(self, gradient: Value, copies: Value) -> Value:
        return gradient / Cast(gradient.dtype)(copies)


class Choose(Operator):
    """(first, second, flag): the first tensor if the 0-d flag is true, and otherwise the second."""

    public = False
    follows = exact = True

    def rule(self, first: Value, second: Value, flag: Value) -> Rule:
        dims = letters(first.ndim)
        return Rule(f"{dims},{dims},->{dims}")

    def reference(self, first: Array, second: Array, flag: Array) -> Array:
        return first if flag else second

    def view(self, first: Array, second: Array, flag: Array, shape: Shape) -> Array:
        return first if flag else second
