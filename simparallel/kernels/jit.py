"""How kernels are compiled, and cached on disk."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
from numba.core import event
from numpy.typing import NDArray

Array = NDArray[Any]

# Sums may be reordered and fused. The flags that assume no NaN or infinity stay off.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_log = logging.getLogger("simparallel.kernels")
_names: dict[int, str] = {}


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is cached as part of them."""
    return numba.njit(**_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function on first use, and keep it on disk if any cache folder is writable."""
    name = function.__name__
    if numba.config.DISABLE_JIT:
        return function
    if numba.config.BOUNDSCHECK:
        function.__qualname__ += "_boundscheck"  # Numba's cache key leaves this setting out
    try:
        dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        dispatcher = numba.njit(**_OPTIONS)(function)
    else:
        # Two processes that add signatures to one cache index can swap each other's code.
        lock = os.path.join(dispatcher.stats.cache_path, f"{function.__qualname__}.lock")
        dispatcher.compile = _locked(lock)(dispatcher.compile)
    _names[id(dispatcher)] = name
    return dispatcher


def specialise(template: Callable[..., Any], scalar: Callable[..., Any]) -> Any:
    """A kernel made of `template` with its global `SCALAR` bound to a function of numbers.

    The scalar's code is part of the cached name, so editing it never leaves a stale kernel.
    """
    inlined = numba.njit(error_model="numpy")(scalar)
    function = types.FunctionType(template.__code__, {**template.__globals__, "SCALAR": inlined})
    code = scalar.__code__
    known = {name: scalar.__globals__.get(name) for name in code.co_names}
    captured = [cell.cell_contents for cell in scalar.__closure__ or ()]
    numbers = [item for item in (*known.values(), *captured) if isinstance(item, int | float)]
    text = repr((code.co_code, code.co_consts, code.co_names, numbers))
    function.__name__ = f"{template.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    function.__qualname__ = function.__name__
    return kernel(function)


@contextmanager
def _locked(path: str) -> Iterator[None]:
    descriptor = None
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


class _Announcer(event.Listener):
    def on_start(self, compilation: Any) -> None:
        if name := _names.get(id(compilation.data["dispatcher"])):
            _log.info("compiling kernel %s", name)

    def on_end(self, compilation: Any) -> None:
        """Only the start is worth a line."""


event.register("numba:compile", _Announcer())
