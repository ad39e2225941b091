"""Refuses work that would not fit in memory, before anything is allocated."""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from simparallel.errors import TooLarge

_ALWAYS_FITS = 1 << 20
# The settings of glibc's allocator, by their numbers.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# How often recycled memory is looked at, and by how many bytes it may exceed what is in use.
_WATCH_SECONDS, _SLACK = 0.01, 1 << 28
_C_LIBRARY: Any = ctypes.CDLL(None) if os.name == "posix" else None


def available() -> int | None:
    """Bytes that may still be used: SIMPARALLEL_MEMORY_GB, or else what the system reports."""
    if (text := os.environ.get("SIMPARALLEL_MEMORY_GB")) is not None:
        try:
            return int(float(text) * 1e9)
        except (ValueError, OverflowError):
            raise ValueError(f"SIMPARALLEL_MEMORY_GB must be a number, not {text!r}.") from None
    limits = []
    with suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            limits.append(int(found[1]) * 1024)
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


def require(size: int, what: str) -> None:
    """Raise TooLarge unless `size` more bytes fit."""
    if size > _ALWAYS_FITS and (limit := available()) is not None and size > limit:
        raise TooLarge(
            f"{what} needs about {show_bytes(size)}, and {show_bytes(limit)} are available. "
            "Use smaller sizes, or sp.plan, which allocates nothing."
        )


def give_back() -> None:
    """Return to the system what this process has freed, if its C library keeps that."""
    if hasattr(_C_LIBRARY, "malloc_trim"):
        _C_LIBRARY.mallopt(_TRIM_THRESHOLD, 0)  # or a thread's heap would keep its free end
        _C_LIBRARY.malloc_trim(0)


def keep_freed() -> None:
    """Take the thresholds on which glibc settles by itself among large arrays."""
    if hasattr(_C_LIBRARY, "malloc_trim"):
        _C_LIBRARY.mallopt(_MMAP_THRESHOLD, 1 << 25)
        _C_LIBRARY.mallopt(_TRIM_THRESHOLD, 1 << 26)


@contextmanager
def recycled(size: int) -> Iterator[None]:
    """Have glibc use the memory of large arrays again, in a block that needs about `size` bytes.

    It would map each of them afresh, which adds a fifth to the time of a large check. Unlike a pool
    of buffers it joins free neighbours, so arrays of all sizes share the same memory.
    """
    if not hasattr(_C_LIBRARY, "malloc_trim"):
        yield
        return
    done, ceiling = threading.Event(), _resident() + size + _SLACK
    keeper = threading.Thread(target=_keep_below, args=(ceiling, done), daemon=True)
    keeper.start()
    _C_LIBRARY.mallopt(_MMAP_MAX, 0)
    _C_LIBRARY.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        done.set()
        keeper.join()
        _C_LIBRARY.mallopt(_MMAP_MAX, 1 << 16)  # the default
        keep_freed()
        _C_LIBRARY.malloc_trim(0)


def _keep_below(ceiling: int, done: threading.Event) -> None:
    """Return the free gaps whenever the process outgrows what it needs, as when no gap fits."""
    while not done.wait(_WATCH_SECONDS):
        if _resident() > ceiling:
            _C_LIBRARY.malloc_trim(0)
            ceiling = max(ceiling, _resident() + _SLACK)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def show_bytes(size: float) -> str:
    """A size in decimal units, such as "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"
