"""Layer normalisation: one fused kernel, or an expansion if a normalised dimension is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType, computable
from simparallel.graph import Rule, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.arithmetic import Sqrt
from simparallel.operators.base import Draw, Operator, Sample, dimension, floats, fold
from simparallel.operators.reduce import ReduceMean, sum_to
from simparallel.operators.shape import Cast, filled


class _LayerNorm(Operator):
    begin_norm_axis: int = 1
    begin_params_axis: int = 1
    epsilon: float = 1e-7

    roundings = 16

    def axes(self, ndim: int) -> Shape:
        return tuple(range(dimension(self.begin_norm_axis, ndim), ndim))

    def relate(self, form: str, x: Value, summed: bool = False) -> Rule:
        """`form` has X for a full tensor, P for a parameter and S for a statistic."""
        dims = letters(x.ndim)
        norm, params = self.axes(x.ndim)[0], dimension(self.begin_params_axis, x.ndim)
        text = form.replace("X", dims).replace("P", dims[params:])
        text = text.replace("S", dims[:norm].ljust(x.ndim, "1"))
        return Rule(text, coupled=dims[norm:], sum=dims[:params] if summed else "")


class LayerNorm(_LayerNorm):
    """Returns y, and the mean and biased variance over the dimensions from `begin_norm_axis`."""

    ndims = range(1, 5)

    def rule(self, x: Value, gamma: Value, beta: Value) -> Rule:
        return self.relate("X,P,P->X,S,S", x)

    def dtypes(self, x: Value, gamma: Value, beta: Value) -> tuple[DType, ...]:
        floats(x, gamma, beta)
        return x.dtype, computable(x.dtype), computable(x.dtype)

    def reference(self, x: Array, gamma: Array, beta: Array) -> tuple[Array, ...]:
        axes = self.axes(x.ndim)
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        return (x - mean) / np.sqrt(variance + self.epsilon) * gamma + beta, mean, variance

    def kernel(self, x: Array, gamma: Array, beta: Array, y: Array, *statistics: Array) -> None:
        cut, flat = self.axes(x.ndim)[0], [array.ravel() for array in (gamma, beta, *statistics)]
        kernels.norm.layer_norm(fold(x, cut), *flat[:2], fold(y, cut), *flat[2:], self.epsilon)

    def expand(self, x: Value, gamma: Value, beta: Value) -> tuple[Value, ...]:
        average, wide = ReduceMean(True, self.axes(x.ndim)), Cast(computable(x.dtype))(x)
        mean = average(wide)
        centred = wide - mean
        variance = average(centred * centred)
        y = centred / Sqrt()(variance + self.epsilon) * gamma + beta
        return Cast(x.dtype)(y), mean, variance

    def gradient(self, x: Value, gamma: Value, *rest: Any) -> tuple[Value | None, ...]:
        _, _, mean, variance, dy, dmean, dvariance = rest
        grad = LayerNormGrad(self.begin_norm_axis, self.begin_params_axis, self.epsilon)
        dx, *dparameters = grad(dy, x, gamma, mean, variance) if dy else (filled(x, 0), None, None)
        count = math.prod(x.shape[axis] for axis in self.axes(x.ndim))
        if dmean:
            dx = dx + dmean / count
        if dvariance:
            dx = dx + (x - mean) * (dvariance * (2 / count))
        return Cast(x.dtype)(dx), *dparameters

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, ...]:
        x, gamma, beta = map(np.abs, inputs)
        mean, variance = x.mean(self.axes(x.ndim), keepdims=True), outputs[2]
        y = (x + mean) / np.sqrt(variance + self.epsilon) * gamma + beta
        return y, mean, variance + mean * mean

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        norm, params = (len(shape) - draw.integer(1, len(shape)) for _ in range(2))
        return cls(norm, params), [shape, shape[params:], shape[params:]]


class LayerNormGrad(_LayerNorm):
    """(dy, x, gamma, mean, variance) to the gradients of x, gamma and beta."""

    public = False

    def rule(self, dy: Value, *rest: Value) -> Rule:
        return self.relate("X,X,P,S,S->X,P,P", dy, summed=True)

    def dtypes(self, dy: Value, x: Value, *rest: Value) -> tuple[DType, ...]:
        return x.dtype, computable(x.dtype), computable(x.dtype)

    def _formula(
        self, dy: Array, unit: Array, gamma: Array, variance: Array, sign: int
    ) -> tuple[Array, ...]:
        axes, lead, scaled = self.axes(dy.ndim), tuple(range(dy.ndim - gamma.ndim)), dy * gamma
        shares = scaled.mean(axes, keepdims=True) + unit * (scaled * unit).mean(axes, keepdims=True)
        dx = (scaled + sign * shares) / np.sqrt(variance + self.epsilon)
        return dx, (dy * unit).sum(lead), dy.sum(lead)

    def reference(
        self, dy: Array, x: Array, gamma: Array, mean: Array, variance: Array
    ) -> tuple[Array, ...]:
        return self._formula(dy, (x - mean) / np.sqrt(variance + self.epsilon), gamma, variance, -1)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, ...]:
        dy, x, gamma, mean, variance = inputs
        unit = np.abs(x - mean) / np.sqrt(variance + self.epsilon)
        return self._formula(np.abs(dy), unit, np.abs(gamma), variance, 1)

    def kernel(self, *operands: Array) -> None:
        cut = self.axes(operands[0].ndim)[0]
        views = [fold(a, cut) if i in (0, 1, 5) else a.ravel() for i, a in enumerate(operands)]
        kernels.norm.layer_norm_gradient(*views, self.epsilon)

    def expand(
        self, dy: Value, x: Value, gamma: Value, mean: Value, variance: Value
    ) -> tuple[Value, ...]:
        average, deviation = ReduceMean(True, self.axes(x.ndim)), Sqrt()(variance + self.epsilon)
        dy, wide = Cast(mean.dtype)(dy), Cast(mean.dtype)(x)
        unit, scaled = (wide - mean) / deviation, dy * gamma
        dx = (scaled - average(scaled) - unit * average(scaled * unit)) / deviation
        return Cast(x.dtype)(dx), sum_to(dy * unit, gamma.shape), sum_to(dy, gamma.shape)
