"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest

from simparallel.operators import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CALL_THE_TESTS = """
for _name, _item in list(globals().items()):
    if _name.startswith("test_"):
        _item()
"""


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    )


def pages_with_code(*, torch):
    """Those that import torch are run by tests/peers."""
    return [x for x in PAGES if code_of(x) and ("import torch" in code_of(x)) == torch]


@pytest.mark.parametrize("page", pages_with_code(torch=False), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem.replace('-', '_')}_examples.py"
    script.write_text(code_of(page) + CALL_THE_TESTS)
    with mock.patch.dict(REGISTRY):  # a page may define operators
        runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
