"""docs/operators.md is what its tool writes."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def page():
    return runpy.run_path(str(ROOT / "tools" / "operator_table.py"))["page"]()


def test_the_page_is_current(page):
    stored = (ROOT / "docs" / "operators.md").read_text(encoding="utf-8")
    assert stored == page, "run: python tools/operator_table.py"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("MatMul", ["`mk,kn->mn`; sum `k`", "yes", "", "transpose_a"]),
        ("Softmax", ["`ab->ab`; coupled `b`", "yes", "unsplit-axis", ""]),
        ("Transpose", ["`ab->ba` for `input_perm=(1, 0)`", "yes", "", ""]),
        ("Floor", ["`ab->ab`", "zero", "", ""]),
        ("ResizeBilinear", ["`ncHW->nchw`; halo `HW`", "yes", "resize-height, C10, C11", ""]),
    ],
)
def test_a_row_has_the_rule_the_gradient_the_refusals_and_the_hazards(page, name, cells):
    (row,) = [line for line in page.splitlines() if line.startswith(f"| `{name}(")]
    assert [cell.strip() for cell in row.split("|")[-5:-1]] == cells


@pytest.mark.parametrize(
    ("name", "family"), [("TruncateDiv", "Arithmetic"), ("ReLU", "Activations")]
)
def test_an_operator_stands_under_its_family(page, name, family):
    before = page.partition(f"| `{name}(")[0]
    assert before.rpartition("## ")[2].startswith(family)
