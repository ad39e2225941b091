"""The initializers that MindSpore 2 adds or has changed, and its seed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT32
from simparallel.frontend import initializer as older
from simparallel.frontend.mindspore2 import dataset_config
from simparallel.host.types import Array, Shape
from simparallel.tracing import recipes
from simparallel.tracing.symbols import Symbol
from simparallel.tracing.tensor import Tensor

__all__ = ["Symbol", "TruncatedNormal", "XavierNormal", "initializer", "manual_seed", "set_seed"]


class TruncatedNormal(recipes.Initializer):
    """Normally distributed values that lie from `a` to `b`, whatever `sigma` is."""

    def __init__(
        self, sigma: float = 0.01, mean: float = 0.0, a: float = -2.0, b: float = 2.0
    ) -> None:
        self.sigma, self.mean, self.a, self.b = sigma, mean, a, b

    def draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        from scipy.special import ndtr, ndtri

        low, high = (ndtr((end - self.mean) / self.sigma) for end in (self.a, self.b))
        values = ndtri(rng.uniform(low, high, shape)) * self.sigma + self.mean
        return np.asarray(np.clip(values, self.a, self.b))


class XavierNormal(recipes.XavierUniform):
    """Normal values with variance `gain**2 * 2 / (fan_in + fan_out)`."""

    def draw(self, rng: np.random.Generator, shape: Shape) -> Array:
        fans = math.prod(shape[1:]) + math.prod(shape) // shape[1]
        return np.asarray(rng.normal(0, self.gain * math.sqrt(2 / fans), shape))


_BY_NAME = {"truncatednormal": TruncatedNormal, "xaviernormal": XavierNormal}


def initializer(init: Any, shape: Any = None, dtype: Any = FLOAT32) -> Tensor:
    """A tensor filled by `init`: a name such as "normal", an Initializer, a number or a Tensor."""
    kind = _BY_NAME.get(init.lower().replace("_", "")) if isinstance(init, str) else None
    return recipes.initializer(kind() if kind else init, shape, dtype)


def set_seed(seed: int) -> None:
    """Seed the initializers made from now on, `numpy.random`, and the shuffling of datasets."""
    older.set_seed(seed)
    dataset_config.set_seed(seed)


manual_seed = set_seed
