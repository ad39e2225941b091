"""Losses."""

from __future__ import annotations

from typing import Any

from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.tensor import Tensor
from simparallel.graph.dtypes import computable
from simparallel.planner.settings import one_of


class LossBase(Cell):
    """A loss with a `reduction`: "mean", "sum" or "none"."""

    def __init__(self, reduction: str | None = "mean") -> None:
        super().__init__()
        self.reduction = reduction or "none"
        one_of("reduction", self.reduction, ("mean", "sum", "none"))
        self.mul, self.reduce_mean, self.reduce_sum = ops.Mul(), ops.ReduceMean(), ops.ReduceSum()

    def get_loss(self, x: Tensor, weights: Any = 1.0) -> Any:
        """Weigh and reduce the elements' losses, in at least float32."""
        loss = self.mul(weights, x.astype(computable(x.dtype)))
        if self.reduction != "none":
            loss = (self.reduce_mean if self.reduction == "mean" else self.reduce_sum)(loss)
        return loss.astype(x.dtype)


class MSELoss(LossBase):
    """The squared difference."""

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        difference = logits - labels
        return self.get_loss(difference * difference)


class SoftmaxCrossEntropyWithLogits(LossBase):
    """Cross-entropy of logits with dense labels, or with class numbers if `sparse`.

    Sparse with "mean" runs `.sparse_softmax_cross_entropy` alone. Otherwise it runs `.one_hot`
    (if sparse), `.softmax_cross_entropy`, `.mul` and the reduction.
    """

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse = sparse
        self.one_hot = ops.OneHot()
        self.softmax_cross_entropy = ops.SoftmaxCrossEntropyWithLogits()
        self.sparse_softmax_cross_entropy = ops.SparseSoftmaxCrossEntropyWithLogits()

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        if self.sparse and self.reduction == "mean":
            return self.sparse_softmax_cross_entropy(logits, labels)
        if self.sparse:
            on, off = Tensor(1, logits.dtype), Tensor(0, logits.dtype)
            labels = self.one_hot(labels, logits.shape[-1], on, off)
        return self.get_loss(self.softmax_cross_entropy(logits, labels)[0])
