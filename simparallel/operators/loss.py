"""One-hot labels and the softmax cross-entropies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import INT32, DType, computable
from simparallel.errors import Unsupported
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.arithmetic import Exp, Log
from simparallel.operators.base import (
    Domain,
    Draw,
    Operator,
    Sample,
    Site,
    dimension,
    floats,
    fold,
    int_tuple,
    integers,
    only_first,
)
from simparallel.operators.division import MulNoNan
from simparallel.operators.reduce import ReduceMax, ReduceMean, ReduceSum, Spread
from simparallel.operators.shape import Cast, Fill


class OneHot(Operator):
    """(indices, on, off) to a new dimension of size `depth`. An index outside it gives all off."""

    axis: int = -1
    depth: int = 1
    # Whether the indices are a loss's labels, of which one outside the classes is an error.
    of_labels: bool = field(default=False, kw_only=True)

    exact = positional = True
    ndims = range(1, 3)

    def __post_init__(self) -> None:
        int_tuple((self.axis, self.depth), "OneHot's axis and depth")

    def rule(self, indices: Value, on: Value, off: Value) -> Rule:
        dims, axis = letters(indices.ndim), dimension(self.axis, indices.ndim + 1)
        out = f"{dims[:axis]}z{dims[axis:]}"
        return Rule(f"{dims},,->{out}", sizes={"z": self.depth}, strategy=f"{out},,")

    def dtypes(self, indices: Value, on: Value, off: Value) -> DType:
        integers(indices, "indices")
        if on.dtype != off.dtype:
            raise TypeError("on_value and off_value must have one dtype")
        return on.dtype

    def reference(self, indices: Array, on: Array, off: Array) -> Array:
        if self.of_labels:
            require_labels(indices, self.depth)
        hot = np.where(indices[..., None] == np.arange(self.depth), on, off)
        return np.moveaxis(hot, -1, self.axis)

    def kernel(self, indices: Array, on: Array, off: Array, out: Array, at: Site) -> None:
        if self.of_labels:
            require_labels(indices, self.depth)
        axis = self.axis % out.ndim
        levels, first = fold(out, axis, axis + 1), at.offset(3)[axis]
        kernels.loss.one_hot(fold(indices, axis), on.ravel(), off.ravel(), levels, first)

    def gradient(self, indices: Value, on: Value, off: Value, out: Value, dout: Value) -> Any:
        hot = self(indices, Fill(on.dtype, (), 1)(), Fill(on.dtype, (), 0)())
        return None, ReduceSum()(dout * hot), ReduceSum()(dout * (1 - hot))

    def domains(self, *inputs: Value) -> Sequence[Domain | None]:
        return (Domain(0, self.depth),)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        axis = draw.choice([-1, 0]) if len(shape) == 1 else -1
        return cls(axis, draw.size()), [Spec(shape, INT32), (), ()]


def require_labels(labels: Array, classes: int) -> None:
    wrong = labels[(labels < 0) | (labels >= classes)]
    if wrong.size:
        raise ValueError(f"The label {wrong[0]} is outside the {classes} classes of the logits.")


class LabelHot(OneHot):
    """OneHot of class labels, for which an index outside the classes is an error."""

    public = False

    def kernel(self, indices: Array, on: Array, off: Array, out: Array, at: Site) -> None:
        require_labels(indices, self.depth)
        super().kernel(indices, on, off, out, at)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> None:
        return None


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _cross_entropy(logs: Array, labels: Array) -> Array:
    return -(labels * np.where(labels == 0, 0, logs)).sum(1)


def _cross_entropy_terms(logits: Array, labels: Array) -> tuple[Array, Array]:
    """exp and log turn an absolute error in a shifted logit into a relative one, and back."""
    logs = _log_softmax(logits)
    slope = np.exp(logs) * (1 - np.maximum(logs, -1e3)) + np.abs(labels)
    return _cross_entropy(logs - 1, np.abs(labels)), slope


class SoftmaxCrossEntropyWithLogits(Operator):
    """Returns each row's loss, and `softmax - labels`.

    As in MindSpore the latter is the gradient, though it is the derivative only where the labels
    sum to 1, and the labels get none. A class whose label is 0 may have a logit of -inf.
    """

    conventional = (0, 1)
    roundings = 24
    ndims = range(2, 3)

    def rule(self, logits: Value, labels: Value) -> Rule:
        return Rule("bc,bc->b,bc", coupled="c")

    def dtypes(self, logits: Value, labels: Value) -> DType:
        return floats(logits, labels, same=True)

    def reference(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        logs = _log_softmax(logits)
        return _cross_entropy(logs, labels), np.exp(logs) - labels

    def kernel(self, logits: Array, labels: Array, loss: Array, gradient: Array) -> None:
        kernels.loss.softmax_cross_entropy(logits, labels, loss, gradient)

    def expand(self, logits: Value, labels: Value) -> tuple[Value, Value]:
        wide, back = Cast(computable(logits.dtype))(logits), Cast(logits.dtype)
        shifted = wide - ReduceMax(True, 1)(wide)
        powers = Exp()(shifted)
        total = ReduceSum(True, 1)(powers)
        loss = ReduceSum(False, 1)(MulNoNan()(Log()(total) - shifted, labels))
        return back(loss), back(powers / total - labels)

    def gradient(self, logits: Value, *rest: Any) -> tuple[Value, None]:
        _, _, slope, dloss, dslope = rest
        only_first(self, [dslope])
        return slope * Spread((logits.shape[0], 1), (1,), False)(dloss), None

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, Array]:
        return _cross_entropy_terms(*inputs)

    def domains(self, logits: Value, labels: Value) -> Sequence[Domain | None]:
        return None, Domain(0, 2 / logits.shape[1])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, shape]


class SparseSoftmaxCrossEntropyWithLogits(Operator):
    """The mean loss over the global batch, for integer labels."""

    is_grad: bool = False

    visible = 1
    roundings = 28
    ndims = range(2, 3)

    def __post_init__(self) -> None:
        if self.is_grad:
            raise Unsupported("is_grad=True is not supported; differentiate the loss instead.")

    def rule(self, logits: Value, labels: Value) -> Rule:
        return Rule("bc,b->,bc", coupled="bc")

    def dtypes(self, logits: Value, labels: Value) -> DType:
        integers(labels, "labels")
        return floats(logits)

    def reference(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        require_labels(labels, logits.shape[1])
        logs = _log_softmax(logits)
        hot = labels[:, None] == np.arange(logits.shape[1])
        return _cross_entropy(logs, hot).mean(), np.exp(logs) - hot

    def expand(self, logits: Value, labels: Value) -> tuple[Value, Value]:
        on, off = (Fill(logits.dtype, (), level)() for level in (1, 0))
        hot = LabelHot(-1, logits.shape[1])(labels, on, off)
        losses, slope = SoftmaxCrossEntropyWithLogits()(logits, hot)
        return ReduceMean()(losses), slope

    def gradient(self, logits: Value, *rest: Any) -> tuple[Value, None]:
        _, _, slope, dloss, _ = rest
        return slope * (dloss / logits.shape[0]), None

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, Array]:
        logits, labels = inputs
        losses, slope = _cross_entropy_terms(logits, labels[:, None] == np.arange(logits.shape[1]))
        return losses.mean(), slope

    def domains(self, logits: Value, labels: Value) -> Sequence[Domain | None]:
        return None, Domain(0, logits.shape[1])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(), [shape, Spec(shape[:1], INT32)]
