"""Keeps the compilation and loading of kernels off Hypothesis's clock.

Hypothesis has no public way to stop its clock, but it takes the garbage collector's pauses off
both its deadlines and its health checks. A compilation is a pause of that kind, and is booked so.
"""

from __future__ import annotations

import importlib
import time
from contextlib import suppress
from functools import cache
from typing import Any

from numba.core import event

from simparallel.host.threads import single_threaded_blas


class _Pauses(event.Listener):
    """Numba holds one re-entrant lock whenever it compiles, or loads from its cache."""

    def __init__(self, books: Any) -> None:
        self.books = books
        self.depth, self.start = 0, (0.0, 0.0)

    def on_start(self, _: Any) -> None:
        if not self.depth:
            self.start = time.perf_counter(), self.books._gc_cumulative_time
        self.depth += 1

    def on_end(self, _: Any) -> None:
        self.depth = max(self.depth - 1, 0)
        if not self.depth:  # collections in between are a part of this pause
            self.books._gc_cumulative_time = self.start[1] + time.perf_counter() - self.start[0]


@cache
def exempt_compilation() -> None:
    """Also does now the slow imports that the first step would do."""
    importlib.import_module("simparallel.kernels.products.blas")
    with single_threaded_blas, suppress(ImportError):
        books = importlib.import_module("hypothesis.internal.conjecture.junkdrawer")
        if hasattr(books, "_gc_cumulative_time"):
            event.register("numba:compiler_lock", _Pauses(books))
