"""Makes a rank's program of a plain function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from simparallel.torch import backend as stand_in


def call(function: Callable[..., Any], rank: int) -> Any:
    """`function(rank)` if it needs an argument, and `function(rank, ranks)` if it needs two."""
    needed = [
        x
        for x in inspect.signature(function).parameters.values()
        if x.default is x.empty and x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    ]
    return function(*(rank, dist.get_world_size())[: len(needed)])


def program(function: Callable[..., Any], backend: str) -> Callable[[int], Any]:
    if not callable(function):
        raise TypeError(f"run takes a function, not {function!r}.")

    def run(rank: int) -> Any:
        stand_in.start_provisionally(backend)
        return call(function, rank)

    return run
