"""Compiled kernels on disk: the names that keep them from going stale, and loading them.

It builds on private parts of Numba's cache, which is why setup.cfg has an upper bound on Numba.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import re
import sys
import types
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

_KERNELS = Path(__file__).parent
_IMPORT = re.compile(r"^from simparallel\.kernels\.?([\w.]*) import (\([^)]*\)|.*)", re.M)


def attach(dispatcher: Any) -> None:
    """Give a dispatcher a cache that mends itself, is safe between processes, and loads quickly."""
    try:
        dispatcher._cache = _Cache(dispatcher.py_func)
    except RuntimeError:  # no cache folder is writable
        return
    cache, compile = dispatcher._cache, dispatcher.compile

    def alone(signature: Any) -> Any:
        """A process waits for another that compiles the same, but not for other dtypes."""
        with _locked(f"{cache.stem}.{digest(signature)}.lock"):
            return compile(signature)

    # Inside Numba's own lock, a wait for another process counts as compilation.
    dispatcher.compile = global_compiler_lock(alone)


class _Files(IndexDataCacheFile):
    """A damaged file counts as missing, so its kernel is compiled and written again.

    Numba writes the index first, so after a failed write it can name another signature's code.
    Each entry therefore says what it is for.
    """

    def save(self, key: Any, data: Any) -> None:
        entry = self._dump((self._version, self._source_stamp, key, data))
        super().save(key, (zlib.crc32(entry), entry))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling garbage can raise anything
            checksum, entry = super().load(key)
            if checksum == zlib.crc32(entry):
                *purpose, data = pickle.loads(entry)
                if purpose == [self._version, self._source_stamp, key]:
                    return data
        return None

    def _load_index(self) -> dict[Any, str]:
        try:
            return dict(super()._load_index())
        except Exception:
            return {}


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)
        self.stem = os.path.join(self.cache_path, function.__qualname__)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import every implementation that it has, and `scipy.linalg`.

        That takes longer than all the rest of a start, and the compiler does it when it is needed.
        """
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # Two processes that add to one index at once would lose each other's entries. A full or
        # read-only disk costs only the next run's time.
        with _locked(f"{self.stem}.lock"), suppress(OSError):
            super().save_overload(signature, compiled)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@cache
def imported(path: str) -> str:
    """A digest of a source file and, in turn, of the kernel modules that it imports."""
    pending, sources = [Path(path)], dict[Path, str]()
    while pending:
        file = pending.pop()
        if file in sources or not file.is_file():
            continue
        sources[file] = file.read_text("utf-8")
        for module, names in _IMPORT.findall(sources[file]):
            place = _KERNELS.joinpath(*module.split("."))
            pending.append(place.with_suffix(".py"))
            pending += [place / f"{name}.py" for name in re.findall(r"\w+", names)]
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
