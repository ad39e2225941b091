"""The layers, losses and optimizers of `nn` that MindSpore 2 adds or has changed."""

from __future__ import annotations

import math
from typing import Any

from simparallel.dtypes import FLOAT32
from simparallel.errors import Unsupported
from simparallel.frontend import nn, ops
from simparallel.frontend.mindspore2 import functional, functions, primitives
from simparallel.frontend.mindspore2.initializers import initializer
from simparallel.frontend.nn.layers import Weighted
from simparallel.host.types import Shape
from simparallel.tracing.recipes import HeUniform, Uniform
from simparallel.tracing.tensor import Tensor

_NAMES = """
    AvgPool2d BCELoss BatchNorm1d BatchNorm2d Conv2d Conv2dTranspose CrossEntropyLoss Dense Dropout
    Flatten Identity KLDivLoss LayerNorm LeakyReLU MaxPool2d Mish NLLLoss PReLU SGD SiLU
    SmoothL1Loss _Loss
"""
__all__ = _NAMES.split()

_Loss = nn.LossBase


class _ByFanIn(Weighted):
    """By default both parameters start scaled by the fan-in."""

    _dtype: Any

    def _make_parameters(self, shape: Shape, weight_init: Any, bias_init: Any) -> None:
        weight = HeUniform(math.sqrt(5)) if weight_init is None else weight_init
        weight = initializer(weight, shape, self._dtype)
        bias = Uniform(math.prod(shape[1:]) ** -0.5) if bias_init is None else bias_init
        bias = initializer(bias, (self.out_channels,), self._dtype) if self.has_bias else None
        super()._make_parameters(shape, weight, bias)


def _require_unset(layer: nn.Cell, **options: Any) -> None:
    for name, given in options.items():
        if any(given) if isinstance(given, tuple | list) else given:
            raise Unsupported(f"{type(layer).__name__}'s {name}={given!r} is not supported.")


def _unpadded(pad_mode: str) -> str:
    return "valid" if pad_mode == "pad" else pad_mode


class Dense(_ByFanIn, nn.Dense):
    """x @ weight.T + bias, both scaled by the fan-in at first."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        activation: Any = None,
        dtype: Any = FLOAT32,
    ) -> None:
        self._dtype = dtype
        activation = SiLU() if activation == "silu" else activation
        super().__init__(in_channels, out_channels, weight_init, bias_init, has_bias, activation)


class Conv2d(_ByFanIn, nn.Conv2d):
    """Convolution of NCHW images, scaled by the fan-in at first."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        data_format: str = "NCHW",
        dtype: Any = FLOAT32,
    ) -> None:
        self._dtype = dtype
        window = kernel_size, stride, pad_mode, padding, dilation, group
        super().__init__(
            in_channels, out_channels, *window, has_bias, weight_init, bias_init, data_format
        )


class Conv2dTranspose(_ByFanIn, nn.Conv2dTranspose):
    """The adjoint of a convolution. Its seventh argument is `output_padding`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Any = FLOAT32,
    ) -> None:
        _require_unset(self, output_padding=output_padding)
        self._dtype = dtype
        window = kernel_size, stride, pad_mode, padding, dilation, group
        super().__init__(in_channels, out_channels, *window, has_bias, weight_init, bias_init)


class MaxPool2d(nn.MaxPool2d):
    """Max pooling, without explicit padding or dilation."""

    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        data_format: str = "NCHW",
    ) -> None:
        _require_unset(self, padding=padding, return_indices=return_indices, ceil_mode=ceil_mode)
        if dilation != 1:
            raise Unsupported(f"MaxPool2d's dilation={dilation!r} is not supported.")
        super().__init__(kernel_size, stride, _unpadded(pad_mode), data_format)


class AvgPool2d(nn.AvgPool2d):
    """Average pooling, without explicit padding."""

    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        data_format: str = "NCHW",
    ) -> None:
        _require_unset(
            self, padding=padding, ceil_mode=ceil_mode, divisor_override=divisor_override
        )
        super().__init__(kernel_size, stride, _unpadded(pad_mode), data_format)


class _Unbiased(nn.BatchNorm2d):
    _training_primitive = primitives.BatchNorm

    def __init__(self, *args: Any, dtype: Any = FLOAT32, **kwargs: Any) -> None:
        if dtype != FLOAT32:
            raise Unsupported(f"{type(self).__name__}'s dtype={dtype!r} is not supported.")
        super().__init__(*args, **kwargs)


class BatchNorm2d(_Unbiased):
    """Batch normalisation of NCHW, whose moving variance follows the unbiased one."""


class BatchNorm1d(_Unbiased):
    """Batch normalisation of (N, C) or (N, C, L), whose moving variance is unbiased too."""

    _ndim = 2

    def construct(self, x: Tensor) -> Any:
        if x.ndim != 3:
            return super().construct(x)
        rows = x.swapaxes(1, 2)
        return super().construct(rows.reshape(-1, x.shape[1])).reshape(rows.shape).swapaxes(1, 2)


class LayerNorm(nn.LayerNorm):
    """Layer normalisation, with parameters of a `dtype`."""

    def __init__(
        self,
        normalized_shape: Any,
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
        dtype: Any = FLOAT32,
    ) -> None:
        gamma, beta = (initializer(x, normalized_shape, dtype) for x in (gamma_init, beta_init))
        super().__init__(normalized_shape, begin_norm_axis, begin_params_axis, gamma, beta, epsilon)


class Dropout(nn.Dropout):
    """In training, drops each element with `p`, or else keeps it with `keep_prob`."""

    def __init__(self, keep_prob: float = 0.5, p: Any = None, dtype: Any = FLOAT32) -> None:
        super().__init__(keep_prob if p is None else 1.0 - p, dtype)


class Flatten(nn.Flatten):
    """Merges the dimensions from `start_dim` to `end_dim`."""

    def construct(self, x: Tensor) -> Any:
        return functions.flatten(x, start_dim=self.start_dim, end_dim=self.end_dim)


class PReLU(nn.PReLU):
    """ReLU with learnt slopes, which may be negative."""

    def construct(self, x: Tensor) -> Any:
        return self.prelu(x, self.w.astype(x.dtype))


class LeakyReLU(nn.LeakyReLU):
    """x if it is positive, else `alpha * x`."""

    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__(alpha)
        self.select_op = primitives.Maximum() if alpha <= 1 else primitives.Minimum()


class Identity(nn.Cell):
    """Its input."""

    def construct(self, x: Any) -> Any:
        return x


class SiLU(nn.Cell):
    """x * sigmoid(x). Its primitive is `.silu`."""

    def __init__(self) -> None:
        super().__init__()
        self.silu = ops.SiLU()

    def construct(self, x: Tensor) -> Any:
        return self.silu(x)


class Mish(nn.Cell):
    """x * tanh(softplus(x))."""

    def construct(self, x: Tensor) -> Any:
        return functional.mish(x)


class BCELoss(nn.BCELoss):
    """Binary cross-entropy of probabilities, by default their mean."""

    def __init__(self, weight: Tensor | None = None, reduction: str = "mean") -> None:
        super().__init__(weight, reduction)
        self.binary_cross_entropy = primitives.BinaryCrossEntropy(self.reduction)


class SmoothL1Loss(nn.SmoothL1Loss):
    """Quadratic within `beta` of the target, and linear beyond."""

    def __init__(self, beta: float = 1.0, reduction: str = "none") -> None:
        super().__init__(beta)
        self.reduction, self.smooth_l1_loss = reduction, primitives.SmoothL1Loss(beta, reduction)


class KLDivLoss(nn.LossBase):
    """target * (log(target) - x). "batchmean" divides the sum by the batch."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction, self.kl_div = reduction, primitives.KLDivLoss(reduction)

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        return self.kl_div(logits, labels)


class NLLLoss(nn.LossBase):
    """The negated log-probability of each label's class."""

    def __init__(
        self, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.weight, self.ignore_index = weight, ignore_index

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        return functional.nll_loss(logits, labels, self.weight, self.ignore_index, self.reduction)


class CrossEntropyLoss(NLLLoss):
    """Cross-entropy of logits with class numbers, or with each class's probability."""

    def __init__(
        self,
        weight: Any = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.label_smoothing = label_smoothing

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        options = self.weight, self.ignore_index, self.reduction, self.label_smoothing
        return functional.cross_entropy(logits, labels, *options)


class SGD(nn.SGD):
    """Gradient descent. Without groups, names with "beta" or "gamma" get no weight decay."""

    _decays_all = False
