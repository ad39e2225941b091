"""Batch normalisation. Its statistics are sums like any other, so they are always synchronised."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import DType, computable
from simparallel.graph import Rule, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import (
    POSITIVE,
    Domain,
    Draw,
    Operator,
    Sample,
    Site,
    floats,
    fold,
    only_first,
    require_nchw,
)
from simparallel.operators.channel import along_channels, other_than_channels, per_channel
from simparallel.operators.reduce import ReduceMean
from simparallel.operators.shape import Cast, filled


def _channel_rule(form: str, x: Value, kind: str = "") -> Rule:
    """`form` has X for each full tensor and b for each vector. `kind` marks the other factors."""
    dims = per_channel(x)
    marks: dict[str, Any] = {kind: dims.replace("b", "")} if kind else {}
    return Rule(form.replace("X", dims), **marks)


def _standardised(x: Array, mean: Array, variance: Array, epsilon: float) -> Array:
    unit: Array = x - along_channels(mean, x.ndim)
    unit /= along_channels(np.sqrt(variance + epsilon), x.ndim)
    return unit


def _count(shape: Shape) -> int:
    return math.prod(shape) // shape[1]


class BatchNorm(Operator):
    """Returns y, the mean and biased variance used, and the new moving mean and variance."""

    is_training: bool = False
    epsilon: float = 1e-5
    momentum: float = 0.1
    data_format: str = "NCHW"
    # Whether the moving variance follows the unbiased one, as in MindSpore 2.
    unbiased: bool = dataclasses.field(default=False, kw_only=True)

    writes: ClassVar[dict[int, int]] = {3: 3, 4: 4}
    conventional = (3, 4)
    attributes = ("group_size",)
    roundings = 10
    ndims = range(2, 5, 2)

    def __post_init__(self) -> None:
        require_nchw(self.data_format)
        if not (0 < self.epsilon <= 1 and 0 <= self.momentum <= 1):
            raise ValueError("BatchNorm needs epsilon in (0, 1] and momentum in [0, 1].")

    def rule(self, x: Value, *vectors: Value) -> Rule:
        return _channel_rule("X,b,b,b,b->X,b,b,b,b", x, "coupled" if self.is_training else "")

    def dtypes(self, x: Value, *vectors: Value) -> tuple[DType, ...]:
        floats(x, *vectors)
        statistics = [computable(x.dtype) if self.is_training else v.dtype for v in vectors[2:]]
        return (x.dtype, *statistics, vectors[2].dtype, vectors[3].dtype)

    def _corrected(self, variance: Any, shape: Shape) -> Any:
        count = _count(shape)
        return variance * (count / max(count - 1, 1)) if self.unbiased else variance

    def _moved(self, old: Any, new: Any) -> Any:
        return old * (1 - self.momentum) + new * self.momentum

    def reference(self, x: Array, gamma: Array, beta: Array, *moving: Array) -> tuple[Array, ...]:
        mean, variance = moving
        if self.is_training:
            axes = other_than_channels(x.ndim)
            mean, variance = x.mean(axes), x.var(axes)
            moving = tuple(
                (1 - self.momentum) * old + self.momentum * new
                for old, new in zip(moving, (mean, self._corrected(variance, x.shape)))
            )
        y = _standardised(x, mean, variance, self.epsilon)
        y *= along_channels(gamma, x.ndim)
        y += along_channels(beta, x.ndim)
        return (y, mean, variance, *moving)

    def expand(self, x: Value, gamma: Value, beta: Value, *moving: Value) -> tuple[Value, ...]:
        mean, variance = moving
        if self.is_training:
            wide = Cast(computable(x.dtype))(x)
            mean = ReduceMean(axis=other_than_channels(x.ndim))(wide)
            variance = ChannelVariance()(wide, mean)
            pairs = zip(moving, (mean, self._corrected(variance, x.shape)))
            moving = tuple(Cast(old.dtype)(self._moved(old, new)) for old, new in pairs)
        y = Normalize(self.epsilon)(x, gamma, beta, mean, variance)
        return (y, mean, variance, *moving)

    def gradient(self, x: Value, gamma: Value, *rest: Any) -> tuple[Value | None, ...]:
        mean, variance, dy = rest[4], rest[5], rest[8]
        only_first(self, rest[9:])
        grad = BatchNormGrad(self.is_training, self.epsilon)
        return (*grad(dy, x, gamma, mean, variance), None, None)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, ...]:
        x, gamma, beta, old_mean, old_variance = map(np.abs, inputs)
        mean = x.mean(other_than_channels(x.ndim)) if self.is_training else old_mean
        y = _standardised(x, -mean, outputs[2], self.epsilon)
        y *= along_channels(gamma, x.ndim)
        # An error e in the mean adds e * e to the variance, even where that is exactly 0.
        variance = np.abs(outputs[2]) + mean * mean
        y += along_channels(beta, x.ndim)
        return y, mean, variance, mean + old_mean, variance + old_variance

    def domains(self, *inputs: Value) -> Sequence[Domain | None]:
        return None, None, None, None, POSITIVE

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        return cls(draw.choice([True, False])), [shape, *[shape[1:2]] * 4]


class BatchNormGrad(Operator):
    """(dy, x, gamma, mean, variance) to the gradients of x, gamma and beta."""

    is_training: bool = False
    epsilon: float = 1e-5

    public = False
    roundings = 16

    def __post_init__(self) -> None:
        if not 0 < self.epsilon <= 1:
            raise ValueError("BatchNormGrad needs epsilon in (0, 1].")

    def rule(self, dy: Value, *rest: Value) -> Rule:
        return _channel_rule("X,X,b,b,b->X,b,b", dy, "coupled")

    def dtypes(self, dy: Value, x: Value, *vectors: Value) -> tuple[DType, ...]:
        floats(dy, x, same=True)
        floats(*vectors)
        return x.dtype, computable(x.dtype), computable(x.dtype)

    def _formula(self, dy: Array, unit: Array, scale: Array, sign: int) -> tuple[Array, ...]:
        """It overwrites `unit`, because fresh memory costs more than the arithmetic does."""
        dgamma = np.einsum("ncp,ncp->c", fold(dy, 1, 2), fold(unit, 1, 2))
        dbeta = dy.sum(other_than_channels(dy.ndim))
        if self.is_training:
            share = sign / _count(dy.shape)
            unit *= along_channels(dgamma * share, dy.ndim)
            unit += along_channels(dbeta * share, dy.ndim)
            dy = np.add(unit, dy, out=unit)
        return np.multiply(dy, along_channels(scale, dy.ndim), out=unit), dgamma, dbeta

    def reference(
        self, dy: Array, x: Array, gamma: Array, mean: Array, variance: Array
    ) -> tuple[Array, ...]:
        unit = _standardised(x, mean, variance, self.epsilon)
        return self._formula(dy, unit, gamma / np.sqrt(variance + self.epsilon), -1)

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Array, ...]:
        dy, x, gamma, mean, variance = inputs
        unit = _standardised(x, mean, variance, self.epsilon)
        np.abs(unit, out=unit)
        return self._formula(np.abs(dy), unit, np.abs(gamma) / np.sqrt(variance + self.epsilon), 1)

    def expand(
        self, dy: Value, x: Value, gamma: Value, mean: Value, variance: Value
    ) -> tuple[Value, ...]:
        sums = AffineGrad(self.epsilon)(dy, x, mean, variance)
        if self.is_training:
            return (NormalizeGrad(self.epsilon)(dy, x, gamma, mean, variance, *sums), *sums)
        zero = filled(mean, 0)
        return (Normalize(self.epsilon)(dy, gamma, zero, zero, variance), *sums)


class _Stage(Operator):
    """A step between two of batch normalisation's sums. It is checked as part of the whole."""

    epsilon: float = 0.0

    public = False


class ChannelVariance(_Stage):
    positional = True

    def rule(self, x: Value, mean: Value) -> Rule:
        return _channel_rule("X,b->b", x, "sum")

    def kernel(self, x: Array, mean: Array, out: Array, at: Site) -> None:
        kernels.norm.channel_variance(fold(x, 1, 2), mean, out, _count(at.shape(0)))


class Normalize(_Stage):
    def rule(self, x: Value, *vectors: Value) -> Rule:
        return _channel_rule("X,b,b,b,b->X", x)

    def kernel(self, x: Array, *rest: Array) -> None:
        kernels.norm.normalize(fold(x, 1, 2), *rest[:4], fold(rest[4], 1, 2), self.epsilon)


class AffineGrad(_Stage):
    def rule(self, dy: Value, *rest: Value) -> Rule:
        return _channel_rule("X,X,b,b->b,b", dy, "sum")

    def dtypes(self, dy: Value, *rest: Value) -> DType:
        return computable(dy.dtype)

    def kernel(self, dy: Array, x: Array, *vectors: Array) -> None:
        kernels.norm.affine_gradient(fold(dy, 1, 2), fold(x, 1, 2), *vectors, self.epsilon)


class NormalizeGrad(_Stage):
    positional = True

    def rule(self, dy: Value, *rest: Value) -> Rule:
        return _channel_rule("X,X,b,b,b,b,b->X", dy)

    def kernel(self, dy: Array, x: Array, *rest: Any) -> None:
        *vectors, dx, at = rest
        kernels.norm.normalize_gradient(
            fold(dy, 1, 2),
            fold(x, 1, 2),
            *vectors,
            fold(dx, 1, 2),
            self.epsilon,
            _count(at.shape(0)),
        )
