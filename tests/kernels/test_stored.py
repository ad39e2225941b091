"""The cache of compiled kernels mends itself, and never fails a run."""

import errno
import fcntl
import os

import numba
import pytest
from numba.core import caching, event

from simparallel.kernels import jit


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Makes one kernel anew at each call, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "", raising=False)

    def start():
        def double(x):
            return x + x

        return jit.kernel(double)

    return start


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: bytes(range(256)),
    "one bit": flipped,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_compiled_again_and_replaced(started, tmp_path, suffix, damage):
    assert started()(2) == 4
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    for hits in (0, 1):
        double = started()
        assert (double(2), len(double.stats.cache_hits)) == (4, hits)


def test_an_index_that_names_another_signatures_code_is_not_believed(started, tmp_path):
    double = started()
    assert (double(2), double(0.25)) == (4, 0.5)
    of_integers, of_floats = sorted(tmp_path.rglob("*.nbc"))
    of_floats.write_bytes(of_integers.read_bytes())
    assert started()(0.25) == 0.5


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_does_not_fail_the_run(started, tmp_path, monkeypatch, code):
    def refuse(self, path):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", refuse)
    assert started()(2) == 4
    assert not list(tmp_path.rglob("*.nb?"))


def test_waiting_for_another_process_counts_as_compilation(started, monkeypatch):
    # Hypothesis's clock is stopped from the start of this event to its end.
    double, open_events = started(), []
    with event.install_recorder("numba:compiler_lock") as recorder:

        def wait(*_):
            open_events.append(sum(1 if x.is_start else -1 for _, x in recorder.buffer))

        monkeypatch.setattr(fcntl, "flock", wait)
        assert double(2) == 4
    assert len(open_events) == 2 and all(open_events)  # to compile, and to save


def test_only_the_same_types_of_a_kernel_wait_for_each_other(started, monkeypatch):
    waited = []
    monkeypatch.setattr(fcntl, "flock", lambda file, _: waited.append(os.fstat(file).st_ino))
    assert (started()(2), started()(0.25), started()(3)) == (4, 0.5, 6)
    integers, index, floats, same_index, integers_again = waited
    assert integers == integers_again != floats
    assert index == same_index
