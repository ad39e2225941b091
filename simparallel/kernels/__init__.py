"""Numba kernels. Each module is imported on first use, so that `import simparallel` stays light.

A kernel sees one rank's C-contiguous shards, writes every element of its outputs, allocates
nothing, and is specialised on dtypes alone: never on shape, strategy or number of dimensions.
"""

from __future__ import annotations

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
