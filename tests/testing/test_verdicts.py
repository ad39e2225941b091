"""`pytest --simparallel`, run in a process of its own on a small MindSpore suite."""

import json

import pytest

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
    result.assert_outcomes(passed=3, failed=2, skipped=1)
    result.stdout.fnmatch_lines(["FAILED*test_unsupported*", "FAILED*test_mismatch*"])
    document = json.loads((pytester.path / "out.json").read_text())
    assert document["version"] == 1
    tests = {test["verdict"]: test for test in document["tests"]}
    assert [test["id"] for test in document["tests"]] == [f"test_suite.py::test_{v}" for v in tests]
    assert tests["checked"]["worst_error"] < 1e-12
    assert (tests["refused"]["operator"], tests["refused"]["rule"]) == ("MatMul", "G5")


HEAD = SUITE.partition("def test_checked")[0]
LEGAL, HUGE = "compile(((2, 4), (4, 1)))", "compile(((2, 4), (4, 1)), 1 << 22)"
UNCHECKED = f"""
def test_checked():
    {LEGAL}

def test_after_a_checked_job():
    {LEGAL}
    {HUGE}

def test_beside_a_refusal():
    {HUGE}
    with pytest.raises(RuntimeError):
        compile(((4, 4), (4, 1)))

@pytest.fixture
def unmarked():
    nn.Dense(8, 8).compile(Tensor(np.ones((8, 8), np.float32)))

def test_in_a_fixture(unmarked):
    pass

def test_with_a_swallowed_error():
    try:
        type("Net", (nn.Cell,), dict(construct=lambda _: [][0]))().set_auto_parallel().compile()
    except IndexError:
        pass
"""


def test_a_test_with_an_unchecked_job_is_skipped_with_the_reason(pytester):
    pytester.makepyfile(test_a=HEAD + UNCHECKED, test_b=f"{HEAD}{HUGE}\ndef test_import(): pass")
    result = pytester.runpytest_subprocess("--simparallel", "--mindspore=1.7", "-rs")
    result.assert_outcomes(passed=1, skipped=5)
    result.stdout.fnmatch_lines_random(
        [
            "SKIPPED*test_a.py*Not checked: *Mark the Dense with set_auto_parallel*",
            "SKIPPED*test_a.py*Not checked: A job raised IndexError*",
            "SKIPPED*test_b.py*Not checked: This run*",
        ]
    )
    assert result.ret == 0


@pytest.mark.parametrize(
    ("body", "options", "outcome", "status"),
    [
        ("pass", [], "passed", 1),
        (HUGE, ["-n", "1"], "skipped", 1),
        (HUGE, ["--simparallel-plan", "oversized"], "passed", 0),
        (LEGAL, ["--simparallel-plan", "all"], "passed", 0),
        ("pass", ["--simparallel-plan", "all"], "passed", 1),
    ],
)
def test_a_run_that_checks_nothing_fails(pytester, body, options, outcome, status):
    pytester.makepyfile(f"{HEAD}def test():\n    {body}")
    result = pytester.runpytest_subprocess("--simparallel", *options)
    result.assert_outcomes(**{outcome: 1})
    assert result.ret == status
    assert ("no job was checked" in result.stdout.str()) == bool(status)


def test_a_skipped_subtest_does_not_hide_a_failed_one(pytester):
    pytester.makepyfile(
        """
        import pytest

        def test(subtests):
            with subtests.test():
                assert False
            with subtests.test():
                pytest.skip()

        @pytest.fixture
        def skipping():
            yield
            pytest.skip()

        def test_teardown(skipping):
            assert False
        """
    )
    pytester.runpytest_subprocess("--simparallel", "--simparallel-json", "out.json")
    tests = json.loads((pytester.path / "out.json").read_text())["tests"]
    assert [test["outcome"] for test in tests] == ["failed", "failed"]


def test_without_the_flag_an_installed_mindspore_is_not_shadowed(pytester):
    pytester.makepyfile(
        mindspore="real = True", test_real="def test():\n    from mindspore import real"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
