import runpy
import sys
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "framework_faults.py"))


@pytest.mark.parametrize(
    ("script", "state"),
    [
        ("", "mended"),
        ("assert False, 'Tensor-likes are not close!'", "still wrong"),
        ("assert False, 'no strategy'", "fails aloud: AssertionError: no strategy"),
    ],
)
def test_only_a_difference_counts_as_still_wrong(tmp_path, script, state):
    (tmp_path / "script.py").write_text(script)
    assert TOOL["state"](sys.executable, tmp_path / "script.py") == state


def test_a_missing_interpreter_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["framework_faults.py", "no/python"])
    with pytest.raises(SystemExit):
        TOOL["main"]()
    assert "no interpreter at no/python" in capsys.readouterr().err
