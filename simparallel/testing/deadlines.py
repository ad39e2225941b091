"""Keeps the compilation and loading of kernels off Hypothesis's clock."""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from functools import cache
from typing import Any

from numba.core import event

from simparallel.host.clock import off_the_clock
from simparallel.host.threads import single_threaded_blas


class _Pauses(event.Listener):
    """Numba holds one re-entrant lock whenever it compiles, or loads from its cache."""

    def __init__(self) -> None:
        self._open: list[ExitStack] = []

    def on_start(self, _: Any) -> None:
        pause = ExitStack()
        pause.enter_context(off_the_clock())
        self._open.append(pause)

    def on_end(self, _: Any) -> None:
        if self._open:  # the lock may have been taken before this listened
            self._open.pop().close()


@cache
def exempt_compilation() -> None:
    """Also does now the slow imports that the first step would do."""
    importlib.import_module("simparallel.kernels.products.blas")
    with single_threaded_blas:
        event.register("numba:compiler_lock", _Pauses())
