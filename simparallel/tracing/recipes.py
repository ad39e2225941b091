"""Initializers. Their tensors are drawn only when a run needs them, and the same every time."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT32, DType
from simparallel.errors import Unsupported
from simparallel.host.buffers import frozen
from simparallel.host.types import Array, Shape
from simparallel.tracing.tensor import Tensor

Generator = np.random.Generator


class Initializer:
    """A way to fill a tensor. A subclass defines `draw`, or as in MindSpore `_initialize(arr)`."""

    random = True

    def draw(self, rng: Generator, shape: Shape) -> Array:
        """The values."""
        raise TypeError(f"{type(self).__name__} must define draw(rng, shape) or _initialize(arr).")

    def __call__(self, arr: Array) -> None:
        """Fill an array in place."""
        arr[...] = self.recipe(arr.shape, arr.dtype)()

    def recipe(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """A function that gives the same values at every call."""
        if fill := getattr(self, "_initialize", None):  # which may draw from anywhere, so only once
            array = np.zeros(shape, dtype)
            fill(array)
            return lambda: frozen(array)
        seed = np.random.randint(2**31)
        return lambda: frozen(np.asarray(self.draw(np.random.default_rng(seed), shape), dtype))


class Constant(Initializer):
    """One value everywhere."""

    random = False

    def __init__(self, value: float) -> None:
        self.value = value

    def recipe(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        def constant() -> Array:
            value = np.array(self.value, dtype)
            if value.ndim:
                return np.broadcast_to(value, shape)
            return np.ndarray(shape, dtype, value.tobytes(), 0, (0,) * len(shape))

        return constant


class Zero(Constant):
    """Zeros."""

    def __init__(self) -> None:
        super().__init__(0)


class One(Constant):
    """Ones."""

    def __init__(self) -> None:
        super().__init__(1)


class Normal(Initializer):
    """Normally distributed values."""

    def __init__(self, sigma: float = 0.01, mean: float = 0.0) -> None:
        self.sigma, self.mean = sigma, mean

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return np.asarray(rng.normal(self.mean, self.sigma, shape))


class TruncatedNormal(Initializer):
    """Normally distributed values within two standard deviations of 0."""

    def __init__(self, sigma: float = 0.01) -> None:
        self.sigma = sigma

    def draw(self, rng: Generator, shape: Shape) -> Array:
        values = np.asarray(rng.standard_normal(shape))
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(int(outside.sum()))
        return values * self.sigma


class Uniform(Initializer):
    """Uniform values within `scale` of 0."""

    def __init__(self, scale: float = 0.07) -> None:
        self.scale = scale

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return np.asarray(rng.uniform(-self.scale, self.scale, shape))


def _fans(shape: Shape) -> tuple[int, int]:
    if len(shape) < 2:
        raise ValueError(f"This initializer needs at least 2 dimensions, not the shape {shape}.")
    return math.prod(shape[1:]), math.prod(shape) // shape[1]


class XavierUniform(Initializer):
    """Uniform values with variance `gain**2 * 2 / (fan_in + fan_out)`."""

    def __init__(self, gain: float = 1) -> None:
        self.gain = gain

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return Uniform(self.gain * math.sqrt(6 / sum(_fans(shape)))).draw(rng, shape)


class HeNormal(Initializer):
    """Normal values whose variance a rectifier preserves."""

    def __init__(
        self, negative_slope: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
    ) -> None:
        if mode not in ("fan_in", "fan_out"):
            raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
        if nonlinearity not in ("relu", "leaky_relu"):
            raise Unsupported(f"nonlinearity={nonlinearity!r} is not supported.")
        self.mode = mode
        self.slope = negative_slope if nonlinearity == "leaky_relu" else 0

    def _sigma(self, shape: Shape) -> float:
        return math.sqrt(2 / (1 + self.slope**2) / _fans(shape)[self.mode == "fan_out"])

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return Normal(self._sigma(shape)).draw(rng, shape)


class HeUniform(HeNormal):
    """Uniform values whose variance a rectifier preserves."""

    def draw(self, rng: Generator, shape: Shape) -> Array:
        return Uniform(math.sqrt(3) * self._sigma(shape)).draw(rng, shape)


_KINDS = (Zero, One, Normal, TruncatedNormal, Uniform, XavierUniform, HeNormal, HeUniform)
_BY_NAME: dict[str, Callable[[], Initializer]] = {kind.__name__.lower(): kind for kind in _KINDS}
_BY_NAME |= {"zeros": Zero, "ones": One}


def initializer(init: Any, shape: Any = None, dtype: Any = FLOAT32) -> Tensor:
    """A tensor filled by `init`: a name such as "normal", an Initializer, a number or a Tensor."""
    if isinstance(init, (Tensor, np.ndarray)):
        tensor = init if isinstance(init, Tensor) else Tensor(init)
        if shape is not None and tensor.shape != tuple(np.atleast_1d(shape)):
            raise ValueError(f"The initial tensor has shape {tensor.shape}, but {shape} is needed.")
        return tensor
    if isinstance(init, str):
        kind = _BY_NAME.get(init.lower().replace("_", ""))
        if kind is None:
            raise ValueError(f"No initializer is named {init!r}. There are: {', '.join(_BY_NAME)}.")
        init = kind()
    elif isinstance(init, numbers.Real):
        init = Constant(float(init))
    elif not isinstance(init, Initializer):
        raise TypeError(f"init must be a name, an Initializer, a number or a Tensor, not {init!r}.")
    return Tensor(shape=shape, dtype=dtype, init=init)
