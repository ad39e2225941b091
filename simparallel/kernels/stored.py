"""Compiled kernels on disk: the names that keep them from going stale, and loading them."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.runtime import rtsys

_IMPORT = re.compile(rb"^from simparallel\.kernels(?:\.(\w+) import| import ([\w, ]+))", re.M)


def attach(dispatcher: Any) -> None:
    """Make a dispatcher's cache safe between processes, and quick to load from."""
    # Two processes that add signatures to one cache index can swap each other's code.
    lock = os.path.join(dispatcher.stats.cache_path, f"{dispatcher.py_func.__qualname__}.lock")
    dispatcher.compile = _locked(lock)(dispatcher.compile)
    with suppress(AttributeError):  # another Numba may keep its cache elsewhere
        load = dispatcher._cache.load_overload
        dispatcher._cache.load_overload = lambda types, context: load(types, _Loading(context))


class _Loading:
    """Numba's target context, for code that is compiled already.

    Its `refresh` imports every implementation that Numba has, and `scipy.linalg`. That takes longer
    than all the rest of a start, and the compiler does it again when it is needed.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def refresh(self) -> None:
        rtsys.initialize(self._context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@cache
def imported(path: str) -> str:
    """A digest of a source file and, in turn, of the kernel modules that it imports."""
    pending, sources = [Path(path)], dict[Path, bytes]()
    while pending:
        if (file := pending.pop()) not in sources and file.is_file():
            sources[file] = file.read_bytes()
            names = b",".join(map(b"".join, _IMPORT.findall(sources[file]))).decode()
            pending += [Path(__file__).with_name(f"{x.strip()}.py") for x in names.split(",")]
    return digest(*sources.values())


def description(item: Any, within: tuple[Any, ...] = ()) -> Any:
    """What decides a function's machine code, in a form that is the same in every process."""
    item = getattr(item, "py_func", item)
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_names, [description(x) for x in item.co_consts]
    if isinstance(item, types.FunctionType) and item not in within:
        used = [item.__globals__.get(name) for name in item.__code__.co_names]
        used += [cell.cell_contents for cell in item.__closure__ or ()]
        parts = [item.__code__, item.__defaults__, *used]
        return [description(part, (*within, item)) for part in parts]
    if isinstance(item, tuple):
        return [description(part, within) for part in item]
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
