"""The manual's examples that need PyTorch or JAX."""

from tests.test_docs import pages_with_code, run_examples


@pages_with_code(peers=True)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, tmp_path)
