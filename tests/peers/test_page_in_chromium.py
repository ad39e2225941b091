"""The explanation's page works in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import simparallel as sp
from simparallel.models.dense import DenseStack
from tests.report.samples import MARKUP, marked_up_plan, megatron_plan

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# The page's policy admits no other script, so a frame around it does the clicking and looking.
FRAME = """<iframe style="width:{width}px;height:900px" srcdoc="{page}"></iframe><pre></pre><script>
onload = () => {{
  const view = frames[0], page = view.document;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const title = () => page.querySelector("#detail h2").firstChild.textContent.trim();
  document.querySelector("pre").textContent = JSON.stringify((() => {{ {script} }})());
}};
</script>"""


@pytest.fixture
def browse(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "These tests need Chromium on PATH."

    def run(plan, script, width=1300):
        page = html.escape(sp.explain(plan).html())
        path = tmp_path / "frame.html"
        path.write_text(FRAME.format(page=page, script=script, width=width), "utf-8")
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        flags = [*FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
        command = [browser, *flags, *["--no-sandbox"] * as_root, path.as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True)
        return json.loads(html.unescape(re.search(r"</iframe><pre>(.*?)</pre>", done.stdout)[1]))

    return run


def test_clicks_and_keys_show_an_operators_slices(browse):
    script = """
    const seen = {first: title()};
    all("#operators button")[0].click();
    seen.clicked = title();
    seen.slices = all("#detail figure").map((f) => [...f.querySelectorAll("text")].map((t) => t.textContent));
    all("#operators button")[0].dispatchEvent(new view.KeyboardEvent("keydown", {key: "ArrowDown", bubbles: true}));
    seen.stepped = [title(), texts("[aria-pressed=true] .name")];
    all("a").find((link) => link.textContent === "gradient of w1").click();
    seen.linked = title();
    return seen;
    """  # noqa: E501
    assert browse(megatron_plan(), script) == {
        "first": "fc2",
        "clicked": "fc1",
        "slices": [["0-3", "4-7"], ["0,4", "1,5", "2,6", "3,7"], [*"01234567"]],
        "stepped": ["relu", ["relu"]],
        "linked": "fc1",
    }


@pytest.mark.parametrize("width", [1300, 420])
def test_a_page_for_64_ranks_draws_everything_inside_its_window(browse, width):
    net, x = DenseStack(3, 64, 128, ways=(8, 8)), sp.initializer("zeros", (64, 64))
    script = """
    const middle = (element) => (({top, height}) => top + height / 2)(element.getBoundingClientRect());
    const rows = all("#operators button");
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      dots: all("#edges circle").map((dot, row) => Math.round(Math.abs(middle(dot) - middle(rows[row])))),
      pairs: all("#traffic title").length,
      charts: all(".charts svg").map((chart) => chart.getBoundingClientRect().height > 100),
      loaded: view.performance.getEntriesByType("resource").length,
    };
    """  # noqa: E501
    assert browse(sp.plan(net, x, devices=64), script, width) == {
        "overflow": 0,
        "dots": [0] * 15,
        "pairs": 64 * (7 + 7),
        "charts": [True, True],
        "loaded": 0,
    }


def test_names_with_markup_stay_text(browse):
    script = 'return [title(), texts(".name"), all("img").length, all("script").length];'
    name = MARKUP + r"\x1b[2J\n\u202e.matmul"
    assert browse(marked_up_plan(), script) == [name, [name], 0, 1]
