"""How kernels are compiled."""

from __future__ import annotations

import logging
import types
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.extending import intrinsic

from simparallel.host import collector
from simparallel.host.types import Array
from simparallel.kernels import compiler, stored
from simparallel.kernels.compiler import CHECKED, EXACT, REORDERED, Freedom

# The `picks` of a kernel that is called for one rank.
ALONE = np.zeros((1, 8), np.int64)
# The type of a flat float64 array that a kernel only reads.
READ = numba.types.Array(numba.float64, 1, "C", readonly=True)
_log = logging.getLogger("simparallel.kernels")
_names: dict[int, str] = {}


@cache
def helper(function: Callable[..., Any], freedom: Freedom = REORDERED) -> Any:
    """Let kernels call a function. It is inlined into them, and cached as part of them."""
    compiler.inline(function, lambda *_: function, freedom)
    return function


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function on first use, and keep it on disk if any cache folder is writable."""
    name = function.__name__
    if numba.config.DISABLE_JIT:
        return function
    # Numba's cache key leaves out both this setting and the helpers from other files.
    sources = stored.imported(function.__code__.co_filename)
    function.__qualname__ += f"_{stored.digest(CHECKED, sources)}"
    options |= compiler.options(REORDERED)
    dispatcher = numba.njit(nogil=True, pipeline_class=compiler.Pipeline, **options)(function)
    stored.attach(dispatcher)
    dispatcher.compile = _uncollected(dispatcher.compile)
    _names[id(dispatcher)] = name
    return dispatcher


def compile_once(dispatcher: Any, *signature: Any) -> None:
    """Compile a kernel for these types and no others.

    Writable arrays convert to read-only ones, so `READ` serves for every mixture.
    """
    if not numba.config.DISABLE_JIT:
        dispatcher.compile(signature)
        dispatcher.disable_compile()


def specialise(template: Callable[..., Any], scalar: Callable[..., Any]) -> Any:
    """A kernel made of `template` with its global `SCALAR` bound to a function of numbers.

    The scalar rounds as it is written. Its code is part of the cached name, so editing it never
    leaves a stale kernel.
    """
    inlined = helper(scalar, EXACT)
    function = types.FunctionType(template.__code__, {**template.__globals__, "SCALAR": inlined})
    function.__name__ = f"{template.__name__}_{stored.digest(stored.description(scalar))}"
    function.__qualname__ = function.__name__
    return kernel(function)


@intrinsic
def _pointer(typing: Any, data: Any, offset: Any) -> tuple[Any, Any] | None:
    whole = isinstance(data, numba.types.Array)
    if (whole and data.layout != "C") or data.dtype == numba.types.boolean:
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if whole:
            start = context.make_array(data)(context, builder, start).data
        return builder.gep(start, [arguments[1]], inbounds=True)

    return numba.types.CPointer(data.dtype)(data, numba.types.intp), generate


def _tail(data: Array, offset: int) -> Array:
    if offset < 0:
        raise IndexError("negative offset")
    return data.ravel()[offset:]


# at(data, offset): the elements from a flat offset on, to be indexed from 0 or passed to `at`.
# A pointer compiles several times faster than a slice does, and costs nothing to make.
# Booleans have no pointers, because Numba stores them through one wrongly.
at: Any = helper(_tail) if CHECKED else _pointer


def _uncollected(compile: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def paused(signature: Any) -> Any:
        with collector.paused():
            return compile(signature)

    return paused


class _Announcer(event.Listener):
    def on_start(self, compilation: Any) -> None:
        if name := _names.get(id(compilation.data["dispatcher"])):
            _log.info("compiling kernel %s", name)

    def on_end(self, compilation: Any) -> None:
        """Only the start is worth a line."""


event.register("numba:compile", _Announcer())
