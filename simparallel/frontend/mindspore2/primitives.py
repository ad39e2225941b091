"""The primitives whose numbers or calls have changed since MindSpore 1.7."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

from simparallel.dtypes import FLOAT32, INT64, is_float
from simparallel.frontend import ops, sharding
from simparallel.frontend.primitive import Primitive
from simparallel.frontend.primitives import arrays, criteria
from simparallel.layout import Layout
from simparallel.operators import REGISTRY
from simparallel.tracing.tensor import Tensor, is_traced
from simparallel.tracing.tracer import Tracer

__all__ = [
    "ArgMaxWithValue",
    "ArgMinWithValue",
    "BatchMatMul",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Div",
    "Gather",
    "KLDivLoss",
    "MatMul",
    "Maximum",
    "Minimum",
    "SmoothL1Loss",
    "Tile",
]


def as_float(x: Any) -> Any:
    """Integers and booleans as float32, and anything else as it is."""
    return x.astype(FLOAT32) if isinstance(x, Tensor) and not is_float(x.dtype) else x


class Maximum(Primitive):
    """The larger of two. At a tie each gets half the gradient."""

    _operator = REGISTRY["Maximum"]

    def __init__(self) -> None:
        super().__init__(shares_ties=True)


class Minimum(Maximum):
    """The smaller of two. At a tie each gets half the gradient."""

    _operator = REGISTRY["Minimum"]


class BatchNorm(Primitive):
    """Batch normalisation, whose moving variance follows the unbiased one."""

    _operator = REGISTRY["BatchNorm"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, unbiased=True)


class BinaryCrossEntropy(criteria.BinaryCrossEntropy):
    """Called with (probabilities, labels, weight). The labels get a gradient."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction, label_gradient=True)


class KLDivLoss(Primitive):
    """target * (log(target) - x). The target gets no gradient."""

    _operator = REGISTRY["KLDivLoss"]

    def __init__(self, reduction: str = "mean") -> None:
        self._by_batch = reduction == "batchmean"
        super().__init__("sum" if self._by_batch else reduction)

    def _trace(self, tracer: Tracer, logits: Any, labels: Any) -> Any:  # type: ignore[override]
        loss = self._apply(tracer, self._op, (logits, ops.StopGradient()(labels)))
        with sharding.following(tracer):
            return loss / len(logits) if self._by_batch else loss


class SmoothL1Loss(Primitive):
    """Quadratic within `beta` of the target, and linear beyond."""

    _operator = REGISTRY["SmoothL1Loss"]

    def __init__(self, beta: float = 1.0, reduction: str = "none") -> None:
        super().__init__(beta)
        self.reduction = reduction

    def _trace(self, tracer: Tracer, logits: Any, labels: Any) -> Any:  # type: ignore[override]
        losses = self._apply(tracer, self._op, (logits, labels))
        with sharding.following(tracer):
            return reduced(losses, self.reduction)


def reduced(losses: Any, reduction: str) -> Any:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}.")
    if reduction == "none":
        return losses
    return (ops.ReduceMean if reduction == "mean" else ops.ReduceSum)()(losses)


class Div(Primitive):
    """The quotient. That of integers is a float32."""

    _operator = REGISTRY["Div"]

    def _trace(self, tracer: Tracer, x: Any, y: Any) -> Any:  # type: ignore[override]
        if not any(isinstance(item, Tensor) and is_float(item.dtype) for item in (x, y)):
            x, y = as_float(x), as_float(y)
        return self._apply(tracer, self._op, (x, y))


class ArgMaxWithValue(Primitive):
    """The int64 index of the largest element along `axis`, and that element."""

    _operator = REGISTRY["ArgMaxWithValue"]

    def _trace(self, tracer: Tracer, x: Any) -> Any:  # type: ignore[override]
        index, value = self._apply(tracer, self._op, (x,))
        return index.astype(INT64), value


class ArgMinWithValue(ArgMaxWithValue):
    """The int64 index of the smallest element along `axis`, and that element."""

    _operator = REGISTRY["ArgMinWithValue"]


class Gather(arrays.Gather):
    """Called with (params, indices, axis). A negative index counts from the end."""

    def __init__(self, batch_dims: int = 0) -> None:
        super().__init__()
        if batch_dims:
            self.add_prim_attr("batch_dims", batch_dims)  # which is refused by name

    def _apply(self, tracer: Tracer, op: Any, args: tuple[Any, ...]) -> Any:
        table, indices = args
        constant = type(indices) is Tensor and not is_traced(indices)
        if constant and (given := indices.asnumpy()).min() < 0:
            indices = Tensor(given + (given < 0) * table.shape[op.axis], indices.dtype)
        return super()._apply(tracer, op, (table, indices))


class Tile(Primitive):
    """Called with (x, multiples). A layout describes x, and that of the output its repeats."""

    _operator = REGISTRY["Tile"]

    def _apply(self, tracer: Tracer, op: Any, args: tuple[Any, ...]) -> Any:
        inputs, outputs = self.strategies()
        given = inputs[0] if inputs and len(inputs) == 1 else None
        if not (isinstance(given, Layout) and len(given.dims) == args[0].ndim <= len(op.multiples)):
            return super()._apply(tracer, op, args)
        dims = ((),) * (len(op.multiples) - len(given.dims)) + given.dims
        repeated = [multiple > 1 for multiple in op.multiples]
        if any(axes and again for axes, again in zip(dims, repeated)):
            raise self._refusal("unsplit-axis", "cannot split a dimension of x that it repeats")
        wanted = outputs[0] if outputs else given.with_dims(dims)
        if not isinstance(wanted, Layout) or any(
            before != after and not again
            for before, after, again in zip(dims, wanted.dims, repeated)
        ):
            raise self._refusal("out_strategy", "must leave the other dimensions as they lie")
        tile = ops.Tile().shard((wanted,)).set_prim_instance_name(self._label)
        return tile(*args, op.multiples)


class MatMul(Primitive):
    """Matrix product. It also takes operands that lie as 2-D and 3-D tensor parallelism has them.

    Those are gathered until they agree on the summed dimension.
    """

    _operator = REGISTRY["MatMul"]
    _any_layouts = False

    def add_prim_attr(self, name: str, value: Any) -> Any:
        if name != "enable_nd_tp":
            return super().add_prim_attr(name, value)
        self._any_layouts = bool(value)
        return self

    def _trace(self, tracer: Tracer, a: Any, b: Any) -> Any:  # type: ignore[override]
        op: Any = self._op
        given, _ = self.strategies()
        if self._any_layouts and given and isinstance(given[0], Layout):
            agreed: Any = _agreed(*given, transpose_a=op.transpose_a, transpose_b=op.transpose_b)
        elif self._is_square_grid(tracer.settings.stage_devices):
            agreed = given[0], (given[0][1], 1)
        else:
            return self._apply(tracer, op, (a, b))
        inner = getattr(ops, self.name)(**dataclasses.asdict(op)).shard(agreed)
        product = inner.set_prim_instance_name(self._label)(*sharding.laid_out((a, b), given, ""))
        return sharding.outputs_laid_out(product, self.strategies()[1])

    def _is_square_grid(self, devices: int) -> bool:
        """Whether both matrices are split alike over all ranks, which MindSpore 2 accepts."""
        op: Any = self._op
        first, *others = self.in_strategy or [()]
        plain = not (op.transpose_a or op.transpose_b or self._layouts)
        alike = len(first) == 2 and others == [first] and first[0] != first[1]
        return plain and alike and math.prod(first) == devices


class BatchMatMul(MatMul):
    """A MatMul for each index of the leading dimensions."""

    _operator = REGISTRY["BatchMatMul"]


def _agreed(a: Layout, b: Layout, *, transpose_a: bool, transpose_b: bool) -> tuple[Layout, ...]:
    """The layouts that are left once each operand is gathered where it disagrees with the other."""
    left, right = list(a.dims), list(b.dims)
    (m, k), (j, n) = ((-1, -2) if flipped else (-2, -1) for flipped in (transpose_a, transpose_b))
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(left[k], right[j]))
    left[k] = right[j] = tuple([axis for axis, _ in shared])
    left[m] = tuple(itertools.takewhile(lambda axis: axis not in right[n], left[m]))
    return a.with_dims(tuple(left)), b.with_dims(tuple(right))
