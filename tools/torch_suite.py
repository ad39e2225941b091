"""Runs torch's own distributed_test.py at 3 ranks: on real Gloo, and then on the stand-in.

    python tools/torch_suite.py [PATTERN]

A test counts if it passes on Gloo. Assertions on the profiler's events are set aside on both.
The suite ships with torch, and needs `pip install expecttest`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

RANKS, SECONDS = 3, 60
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
warnings.simplefilter("ignore")

import torch.distributed as dist  # noqa: E402
from torch.testing._internal.common_utils import set_rng_seed  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

from simparallel.torch.launch import Launch, run_ranks  # noqa: E402
from simparallel.torch.world import World  # noqa: E402


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def body(name: str, folder: str) -> Callable[[int], None]:
    """What the suite's own `_run` does in each of its processes."""
    os.environ["TEMP_DIR"] = folder
    for part in ("barrier", "test_dir", "init_dir"):
        Path(folder, part).mkdir()

    def run(rank: int) -> None:
        set_rng_seed()
        test = Tests(name)
        test.rank, test.file_name = rank, f"{folder}/store"
        seconds = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
        dist.init_process_group("gloo", test.init_method, timedelta(seconds=seconds), RANKS, rank)
        test._barrier()
        getattr(Tests, name)(test)
        test._barrier()

    return run


def passes_on_gloo(run: Callable[[int], None]) -> bool:
    def quietly(rank: int) -> None:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        run(rank)

    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=quietly, args=(rank,)) for rank in range(RANKS)]
    deadline = time.monotonic() + SECONDS
    for rank in ranks:
        rank.start()
    while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
        if all(rank.exitcode == 0 for rank in ranks):
            return True
        time.sleep(0.02)
    for rank in ranks:
        rank.kill()
        rank.join()
    return False


def failure_on_stand_in(run: Callable[[int], None]) -> str:
    outcome = run_ranks(run, Launch(World(RANKS), SECONDS, muted=frozenset(range(RANKS))))
    error: Any = outcome.error
    cause = getattr(error, "error", None) or error
    return f"{type(cause).__name__}: {str(cause).splitlines()[0][:160]}" if error else ""


def needs_no_gpu(name: str) -> bool:
    """Most tests that do would only say so from inside their ranks."""
    test = getattr(Tests, name)
    while hasattr(test, "__wrapped__"):
        if re.search("skip_if_(lt_x|no)_gpu", test.__code__.co_qualname):
            return False
        test = test.__wrapped__
    return not getattr(getattr(Tests, name), "__unittest_skip__", False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the tests' names")
    pattern = parser.parse_args().pattern
    suite.PROFILING_SUPPORTED_BACKENDS.clear()
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()
    names = unittest.TestLoader().getTestCaseNames(Tests)
    counted = passed = 0
    for name in [name for name in names if re.search(pattern, name) and needs_no_gpu(name)]:
        with tempfile.TemporaryDirectory() as real, tempfile.TemporaryDirectory() as simulated:
            if not passes_on_gloo(body(name, real)):
                continue
            failure = failure_on_stand_in(body(name, simulated))
        counted, passed = counted + 1, passed + (not failure)
        if failure:
            print(f"{name}: {failure}", flush=True)
    print(f"{passed} of the {counted} tests that pass on Gloo pass on the stand-in.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
