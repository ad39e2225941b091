"""How kernels are compiled, and cached on disk."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]

# Sums may be reordered and fused. The flags that assume no NaN or infinity stay off.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
# With NUMBA_BOUNDSCHECK or NUMBA_DISABLE_JIT, kernels index arrays where they would use pointers.
CHECKED = bool(numba.config.BOUNDSCHECK or numba.config.DISABLE_JIT)
# The `picks` of a kernel that is called for one rank.
ALONE = np.zeros((1, 8), np.int64)
_IMPORT = re.compile(rb"^from simparallel\.kernels(?:\.(\w+) import| import ([\w, ]+))", re.M)
_log = logging.getLogger("simparallel.kernels")
_names: dict[int, str] = {}


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call a function. It is inlined into them, and cached as part of them."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function on first use, and keep it on disk if any cache folder is writable."""
    name = function.__name__
    if numba.config.DISABLE_JIT:
        return function
    # Numba's cache key leaves out both this setting and the helpers from other files.
    function.__qualname__ += f"_{_digest(CHECKED, _imported(function.__code__.co_filename))}"
    try:
        dispatcher = numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    else:
        # Two processes that add signatures to one cache index can swap each other's code.
        lock = os.path.join(dispatcher.stats.cache_path, f"{function.__qualname__}.lock")
        dispatcher.compile = _locked(lock)(dispatcher.compile)
    _names[id(dispatcher)] = name
    return dispatcher


def specialise(
    template: Callable[..., Any], scalar: Callable[..., Any], reorder: bool = False
) -> Any:
    """A kernel made of `template` with its global `SCALAR` bound to a function of numbers.

    The scalar rounds as it is written, unless `reorder` lets a reduction over it be vectorised.
    Its code is part of the cached name, so editing it never leaves a stale kernel.
    """
    # A copy, because Numba registers a function once for all its callers.
    parts = scalar.__code__, scalar.__globals__, None, scalar.__defaults__, scalar.__closure__
    options = _OPTIONS if reorder else _OPTIONS | {"fastmath": False}
    inlined = register_jitable(forceinline=True, **options)(types.FunctionType(*parts))
    function = types.FunctionType(template.__code__, {**template.__globals__, "SCALAR": inlined})
    function.__name__ = f"{template.__name__}_{_digest(_description(scalar), reorder)}"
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


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@cache
def _imported(path: str) -> str:
    """A digest of a source file and, in turn, of the kernel modules that it imports."""
    pending, sources = [Path(path)], dict[Path, bytes]()
    while pending:
        if (file := pending.pop()) not in sources and file.is_file():
            sources[file] = file.read_bytes()
            names = b",".join(map(b"".join, _IMPORT.findall(sources[file]))).decode()
            pending += [Path(__file__).with_name(f"{x.strip()}.py") for x in names.split(",")]
    return _digest(*sources.values())


def _description(item: Any, within: tuple[Any, ...] = ()) -> Any:
    """What decides a function's machine code, in a form that is the same in every process."""
    item = getattr(item, "py_func", item)
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_names, [_description(x) for x in item.co_consts]
    if isinstance(item, types.FunctionType) and item not in within:
        used = [item.__globals__.get(name) for name in item.__code__.co_names]
        used += [cell.cell_contents for cell in item.__closure__ or ()]
        parts = [item.__code__, item.__defaults__, *used]
        return [_description(part, (*within, item)) for part in parts]
    if isinstance(item, tuple):
        return [_description(part, within) for part in item]
    if isinstance(item, np.ndarray):
        return item.dtype.str, item.shape, item.tobytes()
    if isinstance(item, int | float | str | np.generic):
        return item
    return getattr(item, "__name__", None)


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
