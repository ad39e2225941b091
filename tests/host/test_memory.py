import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's malloc")

PRELUDE = """
import resource, time
import numpy as np
from simparallel.host import memory

MB, memory._SLACK = 1 << 20, 0

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()

def is_kept():
    before = resident()
    np.ones(40 * MB, np.uint8)
    return resident() - before > 20 * MB

start = resident()
"""


def run(program):
    """In a process of its own, whose heap has no gaps yet."""
    done = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_recycled_memory_is_used_again_and_then_returned():
    run("""
with memory.recycled(100 * MB):
    assert is_kept() and not is_kept()
assert resident() - start < 20 * MB and not is_kept()
""")


def test_gaps_that_are_too_small_are_returned_at_once():
    run("""
with memory.recycled(100 * MB):
    arrays = [np.ones(size * MB, np.uint8) for size in (40, 1, 40, 1)]
    del arrays[::2]
    larger, deadline = np.ones(60 * MB, np.uint8), time.monotonic() + 60
    while resident() - start > 100 * MB:
        assert time.monotonic() < deadline
        time.sleep(0.01)
""")
