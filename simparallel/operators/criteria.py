"""The losses other than the softmax cross-entropies. As in MindSpore, weights get no gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel.dtypes import INT32, DType, computable
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.activations import Sigmoid, Softplus, logistic
from simparallel.operators.arithmetic import Log, Square
from simparallel.operators.base import (
    POSITIVE,
    Domain,
    Draw,
    Operator,
    Sample,
    floats,
    integers,
    only_first,
)
from simparallel.operators.division import Xlogy
from simparallel.operators.functions import function
from simparallel.operators.logic import Greater, Maximum, Minimum, where
from simparallel.operators.loss import LabelHot, require_labels
from simparallel.operators.pointwise import _Tuned, broadcastable, broadcasting, widest
from simparallel.operators.reduce import ReduceMean, ReduceSum, Spread
from simparallel.operators.shape import Cast, Fill

_REDUCTIONS = ("mean", "sum", "none")
_PROBABILITIES = Domain(0.05, 0.95)
# Keeps BinaryCrossEntropy's logarithms and its gradient finite.
_EPSILON = 1e-12

SigmoidCrossEntropyWithLogits = function(
    "SigmoidCrossEntropyWithLogits",
    lambda x, label: np.logaddexp(x, 0) - x * label,
    lambda x, label: (x if x > 0 else 0.0) - x * label + np.log1p(np.exp(-abs(x))),
    lambda x, label, out, dout: (dout * (Sigmoid()(x) - label), None),
    magnitude=lambda x, label: np.logaddexp(x, 0) + np.abs(x * label),
    domain=(None, Domain(0, 1)),
    conventional=(1,),
    doc="Each element's binary cross-entropy, from logits. The labels get no gradient.",
)


class SmoothL1Loss(_Tuned):
    """Each element's loss: quadratic within `beta` of the target, and linear beyond."""

    beta: float = 1.0

    arity = 2
    roundings = 6
    scalar = staticmethod(
        lambda x, y, beta: (
            (x - y) * (x - y) / (2 * beta) if abs(x - y) < beta else abs(x - y) - beta / 2
        )
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta == 0:
            raise ValueError("SmoothL1Loss's beta must be above 0.")

    def reference(self, x: Array, y: Array) -> Array:
        gap = np.abs(x - y)
        return np.where(gap < self.beta, gap * gap / (2 * self.beta), gap - self.beta / 2)

    def formula(self, x: Value, y: Value, out: Value, dout: Value) -> tuple[Value, Value]:
        slope = dout * Minimum()(Maximum()((x - y) / self.beta, -1), 1)
        return slope, -slope


class L2Loss(Operator):
    """Half the sum of squares."""

    roundings = 4

    def rule(self, x: Value) -> Rule:
        return Rule(f"{letters(x.ndim)}->", sum=letters(x.ndim))

    def dtypes(self, x: Value) -> DType:
        return floats(x)

    def reference(self, x: Array) -> Array:
        return (x * x).sum() / 2

    def expand(self, x: Value) -> Value:
        return Cast(x.dtype)(ReduceSum()(Square()(widest(x))) / 2)

    def gradient(self, x: Value, out: Value, dout: Value) -> Value:
        return x * dout

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape]


class SquareSumAll(Operator):
    """The sum of squares of each of two tensors of one shape."""

    roundings = 4

    def rule(self, x: Value, y: Value) -> Rule:
        dims = letters(x.ndim)
        return Rule(f"{dims},{dims}->,", sum=dims)

    def dtypes(self, x: Value, y: Value) -> DType:
        return floats(x, y, same=True)

    def reference(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (x * x).sum(), (y * y).sum()

    def expand(self, *inputs: Value) -> list[Value]:
        return [Cast(x.dtype)(ReduceSum()(Square()(widest(x)))) for x in inputs]

    def gradient(self, *values: Any) -> list[Value | None]:
        return [dout and x * (dout * 2) for x, dout in zip(values, values[4:])]

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, shape]


class _Reducing(Operator):
    reduction: str = "mean"

    def __post_init__(self) -> None:
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {self.reduction!r}.")


class _ElementLoss(_Reducing):
    """A loss for each element of (x, target, *weights), and then their mean, their sum or neither.

    A subclass gives `parts`, in NumPy, whose sum is each element's loss; `losses`, the same in the
    graph; and `slopes`, the derivatives of those.
    """

    roundings = 32
    weights: ClassVar[tuple[int, ...]] = (0,)
    domain: ClassVar[Sequence[Domain | None]] = ()
    parts: ClassVar[Any]
    losses: ClassVar[Any]
    slopes: ClassVar[Any]

    def rule(self, *inputs: Value) -> Rule:
        if len(inputs) - 2 not in self.weights:
            raise ValueError(f"it takes {2 + self.weights[-1]} tensors")
        shape = inputs[0].shape
        if inputs[1].shape != shape or np.broadcast_shapes(*[x.shape for x in inputs]) != shape:
            raise ValueError(
                "its target must have input 0's shape, and weights must broadcast to it"
            )
        operands, _, dims = broadcasting(*[x.shape for x in inputs]).partition("->")
        if self.reduction == "none":
            return Rule(f"{operands}->{dims}")
        return Rule(f"{operands}->", sum=dims)

    def dtypes(self, *inputs: Value) -> DType:
        floats(*inputs)
        return inputs[0].dtype

    def reduced(self, losses: Any) -> Array:
        return losses if self.reduction == "none" else getattr(np, self.reduction)(losses)

    def reference(self, *inputs: Array) -> Array:
        return self.reduced(sum(self.parts(*inputs)))

    def expand(self, *inputs: Value) -> Value:
        losses = self.losses(*map(widest, inputs))
        if self.reduction != "none":
            losses = (ReduceMean if self.reduction == "mean" else ReduceSum)()(losses)
        return Cast(inputs[0].dtype)(losses)

    def gradient(self, *values: Value) -> list[Value | None]:
        *inputs, _, dout = values
        scale = widest(dout)
        if self.reduction == "mean":
            scale = scale / math.prod(inputs[0].shape)
        found = [slope * scale for slope in self.slopes(*map(widest, inputs))]
        return found + [None] * (len(inputs) - len(found))

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self.reduced(sum(map(np.abs, self.parts(*inputs))))

    def domains(self, *inputs: Value) -> Sequence[Domain | None]:
        return self.domain

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        weights = [broadcastable(draw, shape) for _ in range(draw.choice(cls.weights))]
        return cls(draw.choice(_REDUCTIONS)), [shape, shape, *weights]


class BinaryCrossEntropy(_ElementLoss):
    """Cross-entropy of (probabilities, labels), with an optional weight."""

    # Whether the labels get a gradient, as in MindSpore 2.
    label_gradient: bool = dataclasses.field(default=False, kw_only=True)

    weights = (0, 1)
    domain = (_PROBABILITIES, _PROBABILITIES, POSITIVE)
    conventional = (1, 2)

    def parts(self, x: Array, y: Array, weight: Any = 1) -> list[Array]:
        return [-weight * y * np.log(x + _EPSILON), weight * (y - 1) * np.log(1 - x + _EPSILON)]

    def losses(self, x: Value, y: Value, weight: Any = 1) -> Value:
        return ((y - 1) * Log()(1 - x + _EPSILON) - y * Log()(x + _EPSILON)) * weight

    def slopes(self, x: Value, y: Value, weight: Any = 1) -> list[Value]:
        # MindSpore's form, which is 0 where a probability of 0 or 1 is right.
        found = [(x - y) / Maximum()(x * (1 - x), _EPSILON) * weight]
        if self.label_gradient:
            found.append((Log()(1 - x + _EPSILON) - Log()(x + _EPSILON)) * weight)
        return found

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        # A logarithm turns the rounding of its argument into an absolute error.
        _, y, *weight = map(np.abs, inputs)
        return super().magnitude(inputs, outputs) + self.reduced(math.prod(weight, start=1 + y))


class BCEWithLogitsLoss(_ElementLoss):
    """Binary cross-entropy of (logits, labels, weight, pos_weight)."""

    weights = (2,)
    domain = (None, _PROBABILITIES, POSITIVE, POSITIVE)
    conventional = (2, 3)

    def parts(self, x: Array, y: Array, weight: Array, positive: Array) -> list[Array]:
        return [weight * positive * y * np.logaddexp(-x, 0), weight * (1 - y) * np.logaddexp(x, 0)]

    def losses(self, x: Value, y: Value, weight: Value, positive: Value) -> Value:
        return (y * positive * Softplus()(-x) + (1 - y) * Softplus()(x)) * weight

    def slopes(self, x: Value, y: Value, weight: Value, positive: Value) -> list[Value]:
        return [
            ((1 - y) * Sigmoid()(x) - y * positive * Sigmoid()(-x)) * weight,
            (positive * Softplus()(-x) - Softplus()(x)) * weight,
        ]


class KLDivLoss(_ElementLoss):
    """target * (log(target) - x). "mean" divides by the number of elements."""

    domain = (None, _PROBABILITIES)

    def parts(self, x: Array, y: Array) -> list[Array]:
        return [y * np.log(np.where(y == 0, 1, y)), -y * x]

    def losses(self, x: Value, y: Value) -> Value:
        return Xlogy()(y, y) - y * x

    def slopes(self, x: Value, y: Value) -> list[Value]:
        return [-y, where(Greater()(y, 0), Log()(y) + 1 - x, 0)]


class SoftMarginLoss(_ElementLoss):
    """log(1 + exp(-label * x)). The labels get no gradient."""

    conventional = (1,)

    def parts(self, x: Array, y: Array) -> list[Array]:
        return [np.logaddexp(-x * y, 0)]

    def losses(self, x: Value, y: Value) -> Value:
        return Softplus()(-(x * y))

    def slopes(self, x: Value, y: Value) -> list[Value]:
        return [-y * Sigmoid()(-(x * y))]

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        margin = inputs[0] * inputs[1]
        return outputs[0] + self.reduced(np.abs(margin) * logistic(-margin))


class NLLLoss(_Reducing):
    """(log-probabilities, labels, class weights) to the loss and the labels' total weight."""

    conventional = (2,)
    roundings = 8
    ndims = range(2, 3)

    def rule(self, x: Value, labels: Value, weight: Value) -> Rule:
        return Rule(f"bc,b,c->{'b' if self.reduction == 'none' else ''},", coupled="bc")

    def dtypes(self, x: Value, labels: Value, weight: Value) -> DType:
        integers(labels, "labels")
        return floats(x, weight, same=True)

    def reference(self, x: Array, labels: Array, weight: Array) -> tuple[Array, Array]:
        require_labels(labels, x.shape[1])
        losses, total = -weight[labels] * x[np.arange(len(x)), labels], weight[labels].sum()
        if self.reduction == "none":
            return losses, total
        return losses.sum() / (total if self.reduction == "mean" else 1), total

    def hot(self, x: Value, labels: Value) -> Value:
        """Each row's class. It is a choice and no factor, since other classes may be infinite."""
        on, off = (Fill(computable(x.dtype), (), level)() for level in (1, 0))
        result: Value = Greater()(LabelHot(-1, x.shape[1])(labels, on, off), 0)
        return result

    def expand(self, x: Value, labels: Value, weight: Value) -> tuple[Value, Value]:
        hot = self.hot(x, labels)
        axes = 1 if self.reduction == "none" else ()
        loss = ReduceSum(axis=axes)(where(hot, widest(x) * -weight, 0))
        total = ReduceSum()(where(hot, widest(weight), 0))
        if self.reduction == "mean":
            loss = loss / total
        return Cast(x.dtype)(loss), Cast(x.dtype)(total)

    def gradient(self, x: Value, labels: Value, weight: Value, *rest: Any) -> Any:
        _, total, dloss, dtotal = rest
        only_first(self, [dtotal])
        if self.reduction == "none":
            dloss = Spread(x.shape, (1,), False)(dloss)
        scale = dloss / total if self.reduction == "mean" else dloss
        return where(self.hot(x, labels), -widest(weight) * scale, 0), None, None

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, Array]:
        x, labels, weight = inputs
        loss, total = self.reference(-np.abs(x), labels, np.abs(weight))
        cancelled = total / np.abs(outputs[1]) if self.reduction == "mean" else 1
        return loss * cancelled * cancelled, total

    def domains(self, x: Value, labels: Value, weight: Value) -> Sequence[Domain | None]:
        return None, Domain(0, x.shape[1]), POSITIVE

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.choice(_REDUCTIONS)), [shape, Spec(shape[:1], INT32), shape[1:]]
