"""The workloads that are whole commands, timed from start to exit. Their status verifies them."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from pathlib import Path
from subprocess import STDOUT, Popen
from typing import NamedTuple

from bench.measure import Measurement, resident_bytes


class Command(NamedTuple):
    """The arguments of `python -m`. A `cold` one starts with an empty cache of kernels.

    Any other is first run as `rehearsal`, which fills the cache.
    """

    words: str
    cold: bool = False
    rehearsal: str = ""


_FUZZ = "simparallel fuzz --seed 1 --cases"
_CHECK = "bench.resnet_check --ways 2 4 --batch"
COMMANDS = {
    "cold-demo": Command("simparallel demo", cold=True),
    "cold-fuzz": Command(f"{_FUZZ} 300", cold=True),
    "warm-fuzz": Command(f"{_FUZZ} 1000", rehearsal=f"{_FUZZ} 1000"),
    "check-resnet50": Command(f"{_CHECK} 32", rehearsal=f"{_CHECK} 8"),
}


def timed(words: str, root: Path, cold: bool = False) -> Measurement:
    """The memory is that of the largest process."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as printed:
        environment = os.environ | ({"NUMBA_CACHE_DIR": cache} if cold else {})
        command, start = [sys.executable, "-m", *words.split()], time.perf_counter()
        with Popen(command, cwd=root, env=environment, stdout=printed, stderr=STDOUT) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            printed.seek(0)
            raise RuntimeError(f"{words} failed:\n{printed.read()[-2000:]}")
    return Measurement(seconds, resident_bytes(usage.ru_maxrss), 0.0, True)
