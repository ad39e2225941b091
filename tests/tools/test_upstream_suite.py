"""The tool that runs MindSpore's parallel suite, on a small suite of the same form."""

import importlib
import json
from pathlib import Path

import pytest

SUITE = """
import os
import numpy as np
import pytest
from mindspore import Tensor, context, nn, ops
from mindspore.common.api import _cell_graph_executor
from tests.ut.python.ops.test_math_ops import VirtualLoss

def compile(strategy, size=8):
    class Net(nn.Cell):
        def construct(self, x):
            return VirtualLoss()(ops.Neg().shard(strategy)(x))
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=8)
    context.set_auto_parallel_context(full_batch=True)
    _cell_graph_executor.compile(Net().set_auto_parallel(), Tensor(shape=(size, size)))

def test_runs():
    compile(((2, 4),))

def test_dies():
    os._exit(1)

def test_is_huge():
    compile(((2, 4),), 1 << 22)

@pytest.mark.parametrize("strategy", [((4, 4),), ((16, 1),)], ids=["right", "wrong"])
def test_refused(strategy):
    with pytest.raises(RuntimeError):
        compile(strategy)

def test_swallows():
    try:
        compile(((1, 1),), 0)
    except ValueError:
        pass
"""
SEVERAL_JOBS = """
import pytest
from mindspore import Tensor, nn, ops
from mindspore.common.api import _cell_graph_executor

JOBS = {"good": (ops.Neg(), 8), "zero": (ops.ZerosLike(), 8), "huge": (ops.Neg(), 1 << 22)}

@pytest.mark.parametrize("jobs", ["good-good", "good-huge", "zero-good", "good-zero", "huge-zero"])
def test_jobs(jobs):
    for op, size in map(JOBS.get, jobs.split("-")):
        class Net(nn.Cell):
            def construct(self, x):
                return op(x)
        _cell_graph_executor.compile(Net(), Tensor(shape=(size, size)))
"""
CHECKED = {"id": "test_a.py::test_x", "outcome": "passed", "verdict": "checked"}
REFUSED = CHECKED | {"verdict": "refused", "operator": "Neg", "rule": "G5"}


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("upstream_suite")


def test_a_run_outlives_a_crash_counts_honestly_and_resumes(tool, tmp_path, monkeypatch, capsys):
    suite, results = tmp_path / "checkout/tests/ut/python/parallel", tmp_path / "results"
    suite.mkdir(parents=True)
    (suite / "test_a.py").write_text(SUITE)
    (suite / "test_b.py").write_text("import mindspore.lite\ndef test_1(): ...\ndef test_2(): ...")
    labels = [tool.tally.Label("test_a.py::test_refused*", "refused", "Neg G5")]
    monkeypatch.setattr(tool.tally, "read_labels", lambda path: labels)
    arguments = [str(tmp_path / "checkout"), "--results", str(results)]
    assert tool.main(arguments) == 0
    table = capsys.readouterr().out
    assert table.startswith("8 tests: 5 pass, 3 count, 0 mismatch.")
    assert "7 functions: 2 count, and 1 of those are executed on several ranks." in table
    for row in ("| checked | 1 |", "| planned | 1 |", "| refused | 1 |", "Neg G3 | 1 |"):
        assert row in table
    assert "The process died. | 1 |" in table
    assert "mindspore.lite is not supported by simparallel. | 2 |" in table
    assert sorted(path.name for path in suite.iterdir()) == ["test_a.py", "test_b.py"]

    monkeypatch.setattr(tool, "run", lambda *_: pytest.fail("Everything had been stored."))
    tool.main(arguments)
    assert capsys.readouterr().out == table
    tool.main([*arguments, "--rerun", "uncounted", "--no-run"])
    assert "Not run. | 5 |" in capsys.readouterr().out


def test_one_inconclusive_job_keeps_a_test_from_counting(tool, tmp_path):
    suite, results = tmp_path / "checkout/tests/ut/python/parallel", tmp_path / "results"
    suite.mkdir(parents=True)
    (suite / "test_a.py").write_text(SEVERAL_JOBS)
    tool.main([str(tmp_path / "checkout"), "--results", str(results)])
    judged = {
        test.removeprefix("test_a.py::test_jobs"): tool.tally.judge(record, [])
        for test, record in tool.recorder.load(results).items()
    }
    zero = (False, "Not checked: all its outputs or gradients are zero, infinite or NaN")
    assert judged == {
        "[good-good]": (True, "checked"),
        "[good-huge]": (True, "planned"),
        "[zero-good]": zero,
        "[good-zero]": zero,
        "[huge-zero]": zero,
    }


@pytest.mark.parametrize(
    ("record", "label", "counts"),
    [
        (CHECKED, None, True),
        (CHECKED, ("hollow", "Its feature is ignored"), False),
        (CHECKED, ("refused", "Neg G5"), False),
        (CHECKED | {"outcome": "failed"}, None, False),
        (CHECKED | {"outcome": "skipped"}, None, False),
        (REFUSED | {"outcome": "skipped"}, ("refused", "Neg G5"), False),
        (CHECKED | {"caught": ["ValueError: bad axis"]}, None, False),
        (CHECKED | {"caught": ["ValueError: bad axis"]}, ("rejected", "bad axis"), True),
        (CHECKED | {"errors": ["ValueError: bad shape"]}, ("rejected", "bad axis"), False),
        (CHECKED | {"caught": ["UnsupportedName: no"]}, ("rejected", "no"), False),
        (CHECKED | {"verdict": "unsupported"}, None, False),
        (CHECKED | {"verdict": "mismatch"}, None, False),
        (CHECKED | {"verdict": "none"}, None, False),
        (CHECKED | {"verdict": "none"}, ("no job", ""), True),
        (CHECKED | {"verdict": "none", "message": "All zero."}, ("no job", ""), False),
        (REFUSED, None, False),
        (REFUSED, ("refused", "Neg G5"), True),
        (REFUSED, ("refused", "Mul G5"), False),
        (REFUSED | {"caught": ["StrategyError: no (rule G5)."]}, ("refused", "Neg G5"), True),
        (REFUSED | {"caught": ["StrategyError: no (rule G3)."]}, ("refused", "Neg G5"), False),
        (REFUSED | {"errors": ["ValueError: bad axis"]}, ("refused", "Neg G5"), False),
    ],
)
def test_a_pass_counts_only_for_the_expected_reason(tool, record, label, counts):
    labels = [tool.tally.Label("test_a.py::*", *label)] if label else []
    assert tool.tally.judge(record, labels).counts is counts


def test_the_table_of_labels_is_well_formed(tool, tmp_path):
    # Each file by itself, since a line of the newer may overrule one of the older.
    for path in tool.tally.LABELS["2"]:
        labels = tool.tally.read_labels(path)
        assert len({label[:2] for label in labels}) == len(labels)
        assert all(label.detail or label.kind == "no job" for label in labels)
    (tmp_path / "labels").write_text("# a comment\ntest_a.py::* | fine | really")
    with pytest.raises(ValueError, match="labels:2: 'fine'"):
        tool.tally.read_labels(tmp_path / "labels")


def test_results_of_another_version_are_refused(tool, tmp_path):
    (tmp_path / "test_a.jsonl").write_text(json.dumps(CHECKED | {"version": 0}))
    with pytest.raises(ValueError, match="version 0"):
        tool.recorder.load(tmp_path)


def test_a_folder_without_tests_is_named(tool, tmp_path, capsys):
    with pytest.raises(SystemExit):
        tool.main([str(tmp_path), "--results", str(tmp_path)])
    assert "there are no tests in" in capsys.readouterr().err
