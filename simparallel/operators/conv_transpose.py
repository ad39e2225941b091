"""Transposed convolution: the gradient of a convolution's input, as an operator of its own."""

from __future__ import annotations

import dataclasses
from typing import Any

from simparallel.dtypes import DType
from simparallel.errors import Unsupported
from simparallel.graph import Rule, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, floats, int_tuple
from simparallel.operators.conv import Conv2D, Conv2DBackpropInput


class Conv2DTranspose(Operator):
    """Called with (x, weight, input_sizes). Its result has the shape `input_sizes`.

    The attributes describe the convolution from that shape to x's, so `out_channel` is x's.
    """

    out_channel: int
    kernel_size: Any
    pad_mode: str = "valid"
    pad: Any = 0
    pad_list: Any = None
    mode: int = 1
    stride: Any = 1
    dilation: Any = 1
    group: int = 1
    data_format: str = "NCHW"
    input_sizes: Shape = ()

    arguments = ("input_sizes",)
    linear = True
    ndims = range(4, 5)

    def __post_init__(self) -> None:
        if self.pad_list is not None:
            raise Unsupported("Conv2DTranspose's pad_list is not supported; give pad_mode and pad.")
        self.normalise(input_sizes=int_tuple(self.input_sizes, "input_sizes"))
        names = [field.name for field in dataclasses.fields(self) if field.name != "pad_list"]
        inner = Conv2DBackpropInput(**{name: getattr(self, name) for name in names})
        self.normalise(**{name: getattr(inner, name) for name in names}, _backprop=inner)

    @property
    def backprop(self) -> Conv2DBackpropInput:
        inner: Conv2DBackpropInput = vars(self)["_backprop"]
        return inner

    def rule(self, x: Value, w: Value) -> Rule:
        if len(self.input_sizes) != 4:
            raise ValueError(f"input_sizes must be 4 ints, not {self.input_sizes}")
        rule = self.backprop.rule(x, w)
        # MindSpore's device matrix is x's strategy, and then the result's channels.
        rule.lead_with(rule.inputs[0])
        return rule

    def dtypes(self, x: Value, w: Value) -> DType:
        return floats(x, w, same=True)

    def reference(self, x: Array, w: Array) -> Array:
        return self.backprop.reference(x, w)

    def expand(self, x: Value, w: Value) -> Value:
        return self.backprop(x, w)

    def gradient(self, *values: Value) -> tuple[Value, Value]:
        return self.backprop.gradient(*values)

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        conv: Any
        conv, (_, weight) = Conv2D.sample(draw, shape)
        attributes = {field.name: getattr(conv, field.name) for field in dataclasses.fields(conv)}
        x = (shape[0], conv.out_channel, *[slide.count for slide in conv.slides(shape)])
        return cls(**attributes, input_sizes=shape), [x, weight]
