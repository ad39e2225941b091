"""Holds off Python's cycle collector while a graph and its plan are built, or a step is checked."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Nearly every object made here stays alive, so scanning them again and again frees nothing.

    On 5,000 operators those scans cost more than the planning. If threads overlap, the pause ends
    with the one that began it.
    """
    if began := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if began:
            gc.enable()
