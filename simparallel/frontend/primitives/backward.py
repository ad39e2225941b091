"""The backward operators under MindSpore's names, for backward passes that are written out."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from simparallel.errors import Unsupported
from simparallel.frontend.primitive import Primitive
from simparallel.operators import batch_norm, channel, conv, pool
from simparallel.operators.base import int_tuple, require_nchw
from simparallel.tracing.tracer import Tracer

__all__ = [
    "BatchNormGrad",
    "BiasAddGrad",
    "Conv2DBackpropFilter",
    "Conv2DBackpropInput",
    "MaxPoolGradWithArgmax",
    "ReluGrad",
]
BACKWARD = frozenset(__all__)


class _ConvolutionGradient(Primitive):
    _result_field: ClassVar[str]

    def __init__(
        self,
        out_channel: int,
        kernel_size: Any,
        pad_mode: str = "valid",
        pad: Any = 0,
        pad_list: Any = None,
        mode: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        group: int = 1,
        data_format: str = "NCHW",
    ) -> None:
        if pad_list is not None and any(int_tuple(pad_list, "pad_list")):
            raise Unsupported(f"{self.name}'s pad_list is not supported; give pad_mode and pad.")
        super().__init__(
            out_channel, kernel_size, mode, pad_mode, pad, stride, dilation, group, data_format
        )

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3 or kwargs:
            raise TypeError(f"{self.name} takes 2 tensors and then the shape of its result.")
        shape: dict[str, Any] = {self._result_field: int_tuple(args[2], f"{self.name}'s shape")}
        return self._apply(tracer, dataclasses.replace(self._op, **shape), args[:2])


class Conv2DBackpropInput(_ConvolutionGradient):
    """Called with (dy, weight, the shape of x), it gives the gradient of a convolution's x."""

    _operator, _result_field = conv.Conv2DBackpropInput, "input_sizes"


class Conv2DBackpropFilter(_ConvolutionGradient):
    """Called with (dy, x, the shape of the weight), it gives the gradient of that weight."""

    _operator, _result_field = conv.Conv2DBackpropFilter, "filter_sizes"


class BatchNormGrad(Primitive):
    """Called with (dy, x, gamma, mean, variance), it gives the gradients of x, gamma and beta.

    The mean and the variance are outputs 1 and 2 of BatchNorm.
    """

    _operator = batch_norm.BatchNormGrad

    def __init__(
        self, is_training: bool = False, epsilon: float = 1e-5, data_format: str = "NCHW"
    ) -> None:
        require_nchw(data_format)
        super().__init__(is_training, epsilon)


class ReluGrad(Primitive):
    """Called with (dy, y), it gives dy where y is positive and 0 elsewhere."""

    _operator = channel.ReluGrad

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        shapes = [getattr(x, "shape", ()) for x in args]
        if len(set(shapes)) > 1:
            raise ValueError(f"ReluGrad needs dy and y in one shape, not {shapes}.")
        return super()._trace(tracer, *args, **kwargs)


class BiasAddGrad(Primitive):
    """The sum of dy over every dimension but the channels."""

    _operator = channel.BiasAddGrad


class MaxPoolGradWithArgmax(Primitive):
    """Called with (x, dy, argmax), it gives the gradient of MaxPoolWithArgmax's x."""

    _operator = pool.MaxPoolGradWithArgmax
