"""`mindspore.mint.nn.functional`: activations, layers and losses as functions."""

from __future__ import annotations

import math
from typing import Any

from simparallel.arguments import one_of
from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.frontend import nn, ops
from simparallel.frontend.mindspore2 import mint, primitives
from simparallel.frontend.mindspore2.mint.arguments import in_dtype
from simparallel.frontend.mindspore2.primitives import reduced
from simparallel.operators.base import int_tuple
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import active

_NAMES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy dropout elu embedding gelu
    hardsigmoid hardswish l1_loss layer_norm leaky_relu linear log_softmax logsigmoid mish
    mse_loss nll_loss normalize one_hot pad relu relu6 selu sigmoid silu smooth_l1_loss softmax
    softplus tanh
"""
__all__ = _NAMES.split()


def _activation(primitive: str) -> Any:
    def function(input: Any, inplace: bool = False) -> Any:
        if inplace:
            raise Unsupported("inplace=True is not supported. Use the result.")
        return getattr(ops, primitive)()(input)

    function.__doc__ = f"`ops.{primitive}()`, called."
    return function


relu, relu6, silu, selu = map(_activation, ("ReLU", "ReLU6", "SiLU", "SeLU"))
mish, hardsigmoid, hardswish = map(_activation, ("Mish", "HSigmoid", "HSwish"))
sigmoid, tanh = mint.sigmoid, mint.tanh


def gelu(input: Any, approximate: str = "none") -> Any:
    one_of("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return ops.GeLU()(input)
    return input * 0.5 * (ops.Erf()(input * math.sqrt(0.5)) + 1.0)


def elu(input: Any, alpha: float = 1.0) -> Any:
    return ops.Elu(alpha)(input)


def leaky_relu(input: Any, negative_slope: float = 0.01) -> Any:
    return mint.where(input > 0, input, input * negative_slope)


def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = input * beta
    return mint.where(scaled > threshold, input, ops.Softplus()(scaled) / beta)


def logsigmoid(input: Any) -> Any:
    return -ops.Softplus()(-input)


def _or_implicit(dim: int | None, x: Tensor) -> int:
    """Without a dimension, PyTorch's old choice."""
    if dim is None:
        return 0 if x.ndim in (0, 1, 3) else 1
    return dim


def softmax(input: Any, dim: int | None = None, dtype: Any = None) -> Any:
    return mint.softmax(input, _or_implicit(dim, input), dtype=dtype)


def log_softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> Any:
    return ops.LogSoftmax(_or_implicit(dim, input))(in_dtype(input, dtype))


def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    if p != 2:
        raise Unsupported(f"normalize with p={p} is not supported.")
    return ops.L2Normalize(dim, eps * eps)(input)


def dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    if not training or p == 0:
        return input
    if (tracer := active()) and tracer.cell is None:
        raise Unsupported("Outside a Cell nothing counts dropout's draws. Use nn.Dropout.")
    return ops.Dropout(1.0 - p)(input)[0]


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    rows = ops.MatMul(transpose_b=True)(input.reshape(-1, input.shape[-1]), weight)
    rows = rows if bias is None else rows + bias
    return rows.reshape(*input.shape[:-1], -1)


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    shape = int_tuple(normalized_shape, "normalized_shape")
    weight = mint.ones(shape, dtype=input.dtype) if weight is None else weight
    bias = mint.zeros(shape, dtype=input.dtype) if bias is None else bias
    return ops.LayerNorm(-len(shape), -len(shape), eps)(input, weight, bias)[0]


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Any:
    """The row `padding_idx` gets no gradient."""
    rows = ops.Gather()(weight, input, 0)
    if padding_idx is None:
        return rows
    padded = mint.unsqueeze(input == padding_idx % len(weight), -1)
    return mint.where(padded, ops.StopGradient()(rows), rows)


def one_hot(tensor: Any, num_classes: int = -1) -> Any:
    count = int(tensor.asnumpy().max()) + 1 if num_classes == -1 else num_classes
    return ops.OneHot()(tensor, count, Tensor(1, tensor.dtype), Tensor(0, tensor.dtype))


def pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode != "constant" or min(pad) < 0:
        raise Unsupported("pad supports only the mode 'constant', and no negative amount.")
    last = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    padding = ops.Pad((*[(0, 0)] * (input.ndim - len(last)), *last))
    if not isinstance(value, Tensor) and not value:
        return padding(input)
    return mint.where(padding(mint.ones_like(input)) > 0, padding(input), value)


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return reduced(ops.Square()(input - target), reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return reduced(abs(input - target), reduction)


def smooth_l1_loss(input: Any, target: Any, reduction: str = "mean", beta: float = 1.0) -> Any:
    return primitives.SmoothL1Loss(beta, reduction)(input, target)


def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    return primitives.BinaryCrossEntropy(reduction)(input, target, weight)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    return nn.BCEWithLogitsLoss(reduction, weight, pos_weight).construct(input, target)


def _classes_last(x: Any) -> Any:
    """(N, C, ...) or (C,) as a matrix with a column for each class."""
    if x.ndim > 2:
        x = mint.permute(x, (0, *range(2, x.ndim), 1))
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """A label outside the classes is an error, unless it is `ignore_index`."""
    logs, labels = _classes_last(input), target.reshape(-1)
    count, kept = logs.shape[1], labels != ignore_index
    weight = mint.ones((count,), dtype=logs.dtype) if weight is None else weight
    labels = mint.where(kept, labels, 0)
    marks = ops.OneHot().add_prim_attr("of_labels", value=True)
    hot = marks(labels, count, Tensor(1, logs.dtype), Tensor(0, logs.dtype))
    # A choice and no product, since the other classes' logarithms may be infinite.
    weighted = logs * -weight
    losses = mint.sum(mint.where(hot > 0, weighted, 0), 1)
    if label_smoothing:
        spread = mint.sum(weighted, 1) * (label_smoothing / count)
        losses = losses * (1 - label_smoothing) + spread
    losses = mint.where(kept, losses, 0)
    if reduction == "mean":
        return mint.sum(losses) / mint.sum(mint.where(kept, mint.sum(hot * weight, 1), 0))
    return reduced(losses.reshape(target.shape), reduction)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Of logits with class numbers, or with each class's probability."""
    logs = ops.LogSoftmax(min(1, input.ndim - 1))(input)
    if not is_float(target.dtype):
        return nll_loss(logs, target, weight, ignore_index, reduction, label_smoothing)
    logs, shares = _classes_last(logs), _classes_last(target)
    if label_smoothing:
        shares = shares * (1 - label_smoothing) + label_smoothing / logs.shape[1]
    losses = -mint.sum(logs * (shares if weight is None else shares * weight), 1)
    shape = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    return reduced(losses.reshape(shape), reduction)
