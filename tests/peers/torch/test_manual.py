"""The manual's examples that need torch run."""

import pytest

from tests import test_docs


@pytest.mark.parametrize("page", test_docs.pages_with_code(torch=True), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    test_docs.test_the_examples_run(page, tmp_path, monkeypatch)
