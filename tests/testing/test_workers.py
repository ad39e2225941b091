import os
import time

import pytest

from simparallel.testing import workers


def wait_for_ever(started):
    started.touch()
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        time.sleep(0.01)
    return "it was left to run"


@pytest.mark.parametrize("error", [KeyboardInterrupt, BrokenPipeError])
def test_an_error_ends_the_task_at_hand_and_those_that_wait(tmp_path, capfd, error):
    first, second = tmp_path / "first", tmp_path / "second"
    with pytest.raises(error), workers.pool(1) as pool:
        worker = pool.submit(os.getpid).result()
        tasks = [pool.submit(wait_for_ever, started) for started in (first, second)]
        while not (first.exists() and tasks[1].running()):
            time.sleep(0.01)
        raise error
    assert [type(task.exception()) for task in tasks] == [KeyboardInterrupt] * 2
    assert not second.exists()
    assert not capfd.readouterr().err
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
