"""Walks along the middle dimension of (outer, axis, inner): running totals, and searches."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from simparallel.host.types import Array
from simparallel.kernels.jit import kernel, specialise

SCALAR: Any = None  # bound by `specialise`


def scan(
    scalar: Callable[..., Any],
    start: Any,
    x: Array,
    out: Array,
    first: int,
    exclusive: bool,
    reverse: bool,
) -> None:
    """Run `scalar` along x. `out` takes the totals from position `first` of x on."""
    if out.size:
        _compiled(scalar)(x, out, np.empty(x.shape[2], out.dtype), start, first, exclusive, reverse)


@cache
def _compiled(scalar: Callable[..., Any]) -> Any:
    return specialise(_scan, scalar)


def _scan(
    x: Array, out: Array, totals: Array, start: int, first: int, exclusive: bool, reverse: bool
) -> None:
    outer, n, inner = x.shape
    for row in range(outer):
        for j in range(inner):
            totals[j] = start
        for step in range(n):
            i = n - 1 - step if reverse else step
            wanted = 0 <= i - first < out.shape[1]
            for j in range(inner):
                before = totals[j]
                totals[j] = SCALAR(before, x[row, i, j])
                if wanted:
                    out[row, i - first, j] = before if exclusive else totals[j]


@kernel
def locate(x: Array, wanted: Array, out: Array, first: int) -> None:
    """Where a line holds its wanted value, set `out` to `first` plus the earliest such position."""
    outer, n, inner = x.shape
    for line in range(outer * inner):
        for i in range(n):
            value = x[line // inner, i, line % inner]
            if value == wanted[line] or (value != value and wanted[line] != wanted[line]):
                out[line] = first + i
                break
