"""Losses."""

from __future__ import annotations

from typing import Any

from simparallel.arguments import one_of
from simparallel.dtypes import computable
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.tracing.tensor import Tensor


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
        return self.get_loss(ops.Square()(logits - labels))


class RMSELoss(LossBase):
    """The root of the mean squared difference."""

    def __init__(self) -> None:
        super().__init__()
        self.MSELoss = MSELoss()

    def construct(self, logits: Tensor, label: Tensor) -> Any:
        return ops.Sqrt()(self.MSELoss(logits, label))


class L1Loss(LossBase):
    """The absolute difference. Its own primitive is `.abs`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.abs = ops.Abs()

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        return self.get_loss(self.abs(logits - labels))


class MAELoss(L1Loss):
    """Another name for L1Loss."""


class SmoothL1Loss(LossBase):
    """Each element's loss, unreduced. Its primitive is `.smooth_l1_loss`."""

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__("none")
        self.beta, self.smooth_l1_loss = beta, ops.SmoothL1Loss(beta)

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        return self.smooth_l1_loss(logits, labels)


class SoftMarginLoss(LossBase):
    """log(1 + exp(-label * logit)). Its primitive is `.soft_margin_loss`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.soft_margin_loss = ops.SoftMarginLoss(self.reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        return self.soft_margin_loss(logits, labels)


class BCELoss(LossBase):
    """Binary cross-entropy of probabilities. Its primitive is `.binary_cross_entropy`."""

    def __init__(self, weight: Tensor | None = None, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.weight, self.binary_cross_entropy = weight, ops.BinaryCrossEntropy(self.reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        return self.binary_cross_entropy(logits, labels, _or_ones(self.weight, logits))


class BCEWithLogitsLoss(LossBase):
    """Binary cross-entropy of logits. Its primitive is `.bce_with_logits_loss`."""

    def __init__(
        self,
        reduction: str = "mean",
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(reduction)
        self.weight, self.pos_weight = weight, pos_weight
        self.bce_with_logits_loss = ops.BCEWithLogitsLoss(self.reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        weights = [_or_ones(weight, logits) for weight in (self.weight, self.pos_weight)]
        return self.bce_with_logits_loss(logits, labels, *weights)


def _or_ones(weight: Tensor | None, like: Tensor) -> Any:
    return ops.OnesLike()(like) if weight is None else weight


class CosineEmbeddingLoss(LossBase):
    """For each pair of rows, 1 - cosine where the label is 1, and cosine - margin, if that is
    positive, where it is -1."""

    def __init__(self, margin: float = 0.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        if not -1 <= margin <= 1:
            raise ValueError(f"margin must be from -1 to 1, not {margin}.")
        self.margin, self.maximum = margin, ops.Maximum()

    def construct(self, logits_x1: Tensor, logits_x2: Tensor, labels: Tensor) -> Any:
        a, b = logits_x1, logits_x2
        if a.shape != b.shape or labels.shape != a.shape[:1] + a.shape[2:]:
            raise ValueError(
                f"CosineEmbeddingLoss needs two tensors of one shape and a label for each row, not "
                f"{a.shape}, {b.shape} and {labels.shape}."
            )
        dot, left, right = (self.reduce_sum(x * y, 1) for x, y in ((a, b), (a, a), (b, b)))
        cosine = dot / (ops.Sqrt()(left) * ops.Sqrt()(right))
        alike = ops.Select()(ops.Equal()(labels, 1), 1 - cosine, 0)
        unlike = ops.Select()(ops.Equal()(labels, -1), self.maximum(cosine - self.margin, 0), 0)
        return self.get_loss(alike + unlike)


class SoftmaxCrossEntropyWithLogits(LossBase):
    """Cross-entropy of logits with dense labels, or with class numbers if `sparse`.

    Sparse with "mean" runs `.sparse_softmax_cross_entropy` alone. Otherwise it runs `.one_hot`
    (if sparse), `.softmax_cross_entropy`, `.mul` and the reduction.
    """

    def __init__(self, sparse: bool = False, reduction: str = "none") -> None:
        super().__init__(reduction)
        self.sparse = sparse
        self.one_hot = ops.OneHot().add_prim_attr("of_labels", value=True)
        self.softmax_cross_entropy = ops.SoftmaxCrossEntropyWithLogits()
        self.sparse_softmax_cross_entropy = ops.SparseSoftmaxCrossEntropyWithLogits()

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        if logits.ndim != 2:
            raise ValueError(f"The logits must be (batch, classes), not of shape {logits.shape}.")
        if self.sparse and self.reduction == "mean":
            return self.sparse_softmax_cross_entropy(logits, labels)
        if self.sparse:
            on, off = Tensor(1, logits.dtype), Tensor(0, logits.dtype)
            labels = self.one_hot(labels, logits.shape[-1], on, off)
        return self.get_loss(self.softmax_cross_entropy(logits, labels)[0])
