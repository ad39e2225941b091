"""The processes among which a campaign deals its cases."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener
from typing import Any

from simparallel.host import threads

# Each process loads the kernels for itself, which takes as long as about this many cases.
_LEAST_CASES = 100
# Unless more are asked for. Each needs its own memory, and a container may see cores that it lacks.
_MOST = 8
_LOG = logging.getLogger("simparallel.kernels")


def worthwhile(cases: int) -> int:
    """How many processes get through so many cases soonest."""
    return max(1, min(threads.count(), cases // _LEAST_CASES, _MOST))


@contextmanager
def pool(count: int) -> Iterator[ProcessPoolExecutor]:
    """On Linux they start with all that this process has imported. What they log arrives here."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    records, cores = context.Queue(), max(1, threads.count() // count)
    executor = ProcessPoolExecutor(count, context, _begin, (cores, records))
    executor.submit(int)  # which forks them all, before the listener's thread is there
    listener = QueueListener(records, *_LOG.handlers)
    listener.start()
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
        listener.stop()


def _begin(cores: int, records: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["SIMPARALLEL_THREADS"] = str(cores)
    _LOG.handlers = [QueueHandler(records)]
    _LOG.setLevel(logging.INFO)
    gc.freeze()  # or the collector would copy every page that is shared with the parent
    gc.set_threshold(700, 10, 100)  # full collections walk the caches, which took 6% of the time


def _end_with_parent() -> None:
    """A campaign that is killed must leave no process behind."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
