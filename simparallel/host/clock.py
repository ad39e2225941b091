"""Keeps simparallel's own slow work off Hypothesis's clock.

Hypothesis has no public way to stop its clock, but it takes the garbage collector's pauses off
both its deadlines and its health checks. Our pauses are booked as such.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def off_the_clock() -> Iterator[None]:
    """A block whose time Hypothesis does not count, if it is loaded. Blocks may be nested."""
    books: Any = sys.modules.get("hypothesis.internal.conjecture.junkdrawer")
    if not hasattr(books, "_gc_cumulative_time"):
        yield
        return
    start, paused = time.perf_counter(), books._gc_cumulative_time
    try:
        yield
    finally:  # collections in between are a part of this pause
        books._gc_cumulative_time = paused + time.perf_counter() - start
