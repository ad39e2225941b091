import contextlib
import os

import pytest

from simparallel.frameworks.framework import Crashed
from simparallel.frameworks.isolation import Isolated


def test_a_process_that_aborts_is_replaced_and_set_up_again(tmp_path):
    with contextlib.closing(Isolated("os:chdir", tmp_path)) as process:
        first = process.call("os:getpid")
        with pytest.raises(FileNotFoundError):
            process.call("os:stat", "absent")
        assert process.call("os:getpid") == first != os.getpid()
        with pytest.raises(Crashed, match="Aborted"):
            process.call("os:abort")
        assert process.call("os:getpid") != first
        assert os.path.samefile(process.call("os:getcwd"), tmp_path)
