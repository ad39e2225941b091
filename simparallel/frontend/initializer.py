"""MindSpore's initializers, and their seed."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.errors import missing_name
from simparallel.tracing.recipes import (
    Constant,
    HeNormal,
    HeUniform,
    Initializer,
    Normal,
    One,
    TruncatedNormal,
    Uniform,
    XavierUniform,
    Zero,
    initializer,
)

__all__ = [
    "Constant",
    "HeNormal",
    "HeUniform",
    "Initializer",
    "Normal",
    "One",
    "TruncatedNormal",
    "Uniform",
    "XavierUniform",
    "Zero",
    "initializer",
    "set_seed",
]


def set_seed(seed: int) -> None:
    """Seed the initializers made from now on. As in MindSpore, this seeds `numpy.random`."""
    np.random.seed(seed)


def __getattr__(name: str) -> Any:
    raise missing_name("initializer", name)
