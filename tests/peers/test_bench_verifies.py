"""The benchmark must not time a contestant that trains wrongly."""

import pytest

from bench import measure, problems, with_simparallel


@pytest.mark.parametrize(
    ("changes", "right"), [({}, True), ({"RATE": 1e-30}, False), ({"MOMENTUM": 0.0}, False)]
)
def test_a_wrong_update_is_not_verified(monkeypatch, tmp_path, changes, right):
    monkeypatch.setitem(problems.STEADY, "small", lambda: problems.perceptron(4, batch=16))
    monkeypatch.setattr(measure, "_LEAST_SECONDS", 0)
    expected = str(tmp_path / "expected.npz")
    measure._write_reference("small", expected)
    for name, value in changes.items():
        monkeypatch.setattr(with_simparallel, name, value)
    found = measure._steady(with_simparallel.Simulated, problems.STEADY["small"](), expected)
    assert found.verified == right
