import threading

import pytest

from simparallel.frameworks.dtensor.relay import Relay, wait_until
from simparallel.frameworks.framework import Crashed


@pytest.fixture(scope="module")
def relay():
    together = threading.Barrier(3)
    return Relay(3, lambda _: together.wait(30))


def test_a_thread_runs_until_it_must_wait(relay):
    events = []

    def task(index):
        events.append(f"{index} comes")
        wait_until(lambda: "2 comes" in events)
        events.append(f"{index} goes")

    assert relay.run(task) is None
    assert events == ["0 comes", "1 comes", "2 comes", "2 goes", "0 goes", "1 goes"]


def test_the_first_error_stops_those_that_wait_and_those_that_have_not_begun(relay):
    reached = []

    def task(index):
        reached.append(index)
        if index == 1:
            raise KeyError(index)
        wait_until(lambda: False)
        reached.append("after")

    assert isinstance(relay.run(task), KeyError)
    assert reached == [0, 1]


def test_a_deadlock_is_a_crash_and_the_next_run_is_whole(relay):
    assert isinstance(relay.run(lambda index: wait_until(lambda: index == 1)), Crashed)
    ran = []
    assert relay.run(ran.append) is None
    assert ran == [0, 1, 2]


def test_an_error_at_the_start_is_raised():
    with pytest.raises(ZeroDivisionError):
        Relay(2, lambda index: 1 / index)
