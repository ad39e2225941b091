"""The manual's examples that need torch run."""

import pytest

from tests import test_docs


@pytest.mark.parametrize("page", test_docs.pages_with_code(torch=True), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    test_docs.test_the_examples_run(page, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("accumulation", "3 times"), ("context", "mean that was never taken"), ("tokens", "24 times")],
)
def test_the_frameworks_faults_are_reproduced(command, fault, cause):
    script = test_docs.ROOT / "docs" / "examples" / "shipped_faults.py"
    ran = command("run", "--ranks", "2", str(script), fault)
    assert ran.status == 1 and cause in ran.err
