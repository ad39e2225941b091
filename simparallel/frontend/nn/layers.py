"""Dense, convolutional and pooling layers."""

from __future__ import annotations

from typing import Any

from simparallel.arguments import require_positive
from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.initializer import initializer
from simparallel.frontend.nn.activations import get_activation
from simparallel.host.types import Shape
from simparallel.operators.conv import Conv2D
from simparallel.operators.shape import one_int
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor


class Flatten(Cell):
    """Merges the dimensions from `start_dim` to `end_dim`. By default it gives (batch, -1)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = one_int(start_dim, "start_dim"), one_int(end_dim, "end_dim")

    def construct(self, x: Tensor) -> Any:
        if x.ndim == 1 and (self.start_dim, self.end_dim) == (1, -1):  # as in MindSpore 1.7
            return x.reshape(-1, 1)
        shape, ends = x.shape or (1,), (self.start_dim, self.end_dim)
        first, last = (end + len(shape) if end < 0 else end for end in ends)
        if not 0 <= first <= last < len(shape):
            raise ValueError(f"Flatten cannot merge dimensions {ends} of the shape {x.shape}.")
        return x.reshape(*shape[:first], -1, *shape[last + 1 :])


class Weighted(Cell):
    """A layer with a weight, and perhaps a bias for each of its `out_channels`."""

    out_channels: int
    has_bias: bool

    def _make_parameters(self, shape: Shape, weight_init: Any, bias_init: Any) -> None:
        self.weight = Parameter(initializer(weight_init, shape))
        self.bias = (
            Parameter(initializer(bias_init, (self.out_channels,))) if self.has_bias else None
        )


class Dense(Weighted):
    """x @ weight.T + bias. Its primitives are `.matmul` and `.bias_add`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bias: bool = True,
        activation: Any = None,
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels, self.has_bias = in_channels, out_channels, has_bias
        self._make_parameters((out_channels, in_channels), weight_init, bias_init)
        self.matmul, self.bias_add = ops.MatMul(transpose_b=True), ops.BiasAdd()
        self.activation = get_activation(activation) if isinstance(activation, str) else activation

    def construct(self, x: Tensor) -> Any:
        if x.ndim == 0:
            raise ValueError(
                f"Dense needs a last dimension of {self.in_channels}, not a 0-d input."
            )
        y = self.matmul(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), self.weight)
        if self.has_bias:
            y = self.bias_add(y, self.bias)
        if self.activation is not None:
            y = self.activation(y)
        return y if x.ndim == 2 else y.reshape((*x.shape[:-1], -1))


class Conv2d(Weighted):
    """Convolution of NCHW images. Its primitives are `.conv2d` and `.bias_add`."""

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
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, out_channels=out_channels, group=group)
        if in_channels % group:
            raise ValueError(f"group {group} does not divide in_channels {in_channels}.")
        self.in_channels, self.out_channels, self.has_bias = in_channels, out_channels, has_bias
        self.conv2d = ops.Conv2D(
            out_channels, kernel_size, 1, pad_mode, padding, stride, dilation, group, data_format
        )
        self.bias_add = ops.BiasAdd()
        shape = (out_channels, in_channels // group, *self.conv2d.kernel_size)
        self._make_parameters(shape, weight_init, bias_init)

    def construct(self, x: Tensor) -> Any:
        y = self.conv2d(x, self.weight)
        return self.bias_add(y, self.bias) if self.has_bias else y


class Conv2dTranspose(Weighted):
    """The adjoint of a convolution. Its primitives are `.conv2d_transpose` and `.bias_add`."""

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
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, out_channels=out_channels, group=group)
        if out_channels % group:
            raise ValueError(f"group {group} does not divide out_channels {out_channels}.")
        self.in_channels, self.out_channels, self.has_bias = in_channels, out_channels, has_bias
        self.conv2d_transpose = ops.Conv2DTranspose(
            in_channels, kernel_size, pad_mode, padding, None, 1, stride, dilation, group
        )
        self.bias_add = ops.BiasAdd()
        self._forward = Conv2D(
            in_channels, kernel_size, 1, pad_mode, padding, stride, dilation, group
        )
        shape = (in_channels, out_channels // group, *self._forward.kernel_size)
        self._make_parameters(shape, weight_init, bias_init)

    def construct(self, x: Tensor) -> Any:
        if x.ndim != 4:
            raise ValueError(f"Conv2dTranspose needs 4 dimensions, not the shape {x.shape}.")
        op, sizes = self._forward, [x.shape[0], self.out_channels]
        for axis, size in enumerate(x.shape[2:]):
            stride = op.stride[2 + axis]
            overlap = op.dilation[2 + axis] * (op.kernel_size[axis] - 1) + 1 - stride
            padded = overlap - sum(op.pad[2 * axis : 2 * axis + 2])
            extra = {"same": 0, "valid": max(overlap, 0), "pad": padded}[op.pad_mode]
            sizes.append(size * stride + extra)
        y = self.conv2d_transpose(x, self.weight, tuple(sizes))
        return self.bias_add(y, self.bias) if self.has_bias else y


class ResizeBilinear(Cell):
    """Resizes NCHW images to a `size`, or by an integer `scale_factor`, given at the call."""

    def __init__(
        self,
        half_pixel_centers: bool = False,
        flags: dict[str, bool] | None = None,
        *,
        auto_prefix: bool = True,
    ) -> None:
        super().__init__(auto_prefix, flags)
        self.half_pixel_centers = half_pixel_centers

    def construct(
        self, x: Tensor, size: Any = None, scale_factor: Any = None, align_corners: bool = False
    ) -> Any:
        if (size is None) == (scale_factor is None):
            raise ValueError("ResizeBilinear needs either size or scale_factor.")
        if size is None:
            require_positive(scale_factor=scale_factor)
            size = [extent * scale_factor for extent in x.shape[2:]]
        return ops.ResizeBilinear(tuple(size), align_corners, self.half_pixel_centers)(x)


class MaxPool2d(Cell):
    """Max pooling. Its primitive is `.max_pool`."""

    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        self.max_pool = ops.MaxPool(kernel_size, stride, pad_mode, data_format)

    def construct(self, x: Tensor) -> Any:
        return self.max_pool(x)


class AvgPool2d(Cell):
    """Average pooling. Its primitive is `.avg_pool`."""

    def __init__(
        self,
        kernel_size: Any = 1,
        stride: Any = 1,
        pad_mode: str = "valid",
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        self.avg_pool = ops.AvgPool(kernel_size, stride, pad_mode, data_format)

    def construct(self, x: Tensor) -> Any:
        return self.avg_pool(x)
