"""`pytest --simparallel`, run in a process of its own on a small MindSpore suite."""

import json

SUITE = """
import numpy as np
import pytest
from mindspore import Tensor, context, nn, ops
from mindspore.common.api import _executor

def compile(strategy, size=8):
    class Net(nn.Cell):
        def construct(self, x):
            return ops.MatMul().shard(strategy)(x, x)
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=8)
    _executor.compile(Net().set_auto_parallel(), Tensor(shape=(size, size), init=None)
                      if size > 8 else Tensor(np.ones((8, 8), np.float32)))

def test_checked():
    compile(((2, 4), (4, 1)))

def test_refused():
    with pytest.raises(RuntimeError):
        compile(((4, 4), (4, 1)))

def test_planned():
    compile(((2, 4), (4, 1)), 1 << 22)

def test_unsupported():
    with pytest.raises(RuntimeError):
        ops.NoSuchOperator()

def test_mismatch(monkeypatch):
    from simparallel.operators import REGISTRY
    monkeypatch.setattr(REGISTRY["MatMul"], "kernel", lambda op, a, b, out: out.fill(1))
    try:
        compile(((2, 4), (4, 1)))
    except BaseException:
        pass

def test_none():
    assert nn.Cell
"""


def test_each_verdict_is_written_and_a_swallowed_mismatch_fails(pytester):
    pytester.makeconftest("import mindspore")
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest_subprocess("--simparallel", "--simparallel-json", "out.json")
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(["FAILED*test_unsupported*", "FAILED*test_mismatch*"])
    document = json.loads((pytester.path / "out.json").read_text())
    assert document["version"] == 1
    tests = {test["verdict"]: test for test in document["tests"]}
    assert [test["id"] for test in document["tests"]] == [f"test_suite.py::test_{v}" for v in tests]
    assert tests["checked"]["worst_error"] < 1e-12
    assert (tests["refused"]["operator"], tests["refused"]["rule"]) == ("MatMul", "G5")


def test_without_the_flag_an_installed_mindspore_is_not_shadowed(pytester):
    pytester.makepyfile(
        mindspore="real = True", test_real="def test():\n    from mindspore import real"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
