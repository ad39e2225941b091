"""A plan's text, JSON and page say what the plan does."""

import html
import json
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.layout import drawing
from simparallel.models.dense import DenseStack
from simparallel.planner import cost
from simparallel.planner.lower import lower
from simparallel.planner.program import Transfer
from simparallel.testing.campaign import Campaign
from tests.networks import Convolution, Mlp, normal
from tests.report.samples import MARKUP, marked_up_plan, megatron_plan


def document(plan, against=None):
    return json.loads(sp.explain(plan, against).json())


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


def test_the_json_describes_each_operator():
    found = document(megatron_plan())
    assert (found["format"], found["version"], found["devices"]) == ("simparallel-plan", 1, 8)
    fc2 = next(x for x in found["operators"] if x["name"] == "fc2")
    assert (fc2["type"], fc2["strategy"], fc2["origin"]) == ("MatMul", [[2, 4], [4, 1]], "given")
    assert [(x["name"], x["local_shape"]) for x in fc2["inputs"]] == [
        ("relu", [4, 8]),
        ("w2", [8, 8]),
    ]
    assert found["layouts"][fc2["outputs"][0]["layout"]]["text"] == "[2@4, -] sum over 4@1"
    moved = [found["redistributions"][index] for index in fc2["redistributions"]]
    # Two rings of 4 ranks sum 4x8 float64 each, and four rings of 2 sum 8x8.
    assert {(x["phase"], x["tensor"], x["bytes"], x["least_bytes"]) for x in moved} == {
        ("forward", "fc2", 2 * 2 * 3 * 256, 2 * 2 * 3 * 256),
        ("backward", "gradient of w2", 4 * 2 * 1 * 512, 4 * 2 * 1 * 512),
    }


def test_a_gather_that_is_then_sliced_shows_its_excess():
    options = {"devices": 8, "dataset_strategy": "data_parallel"}
    plan = sp.plan(ops.ReLU().shard(((1, 8),)), normal(8, 8), **options)
    (moved,) = document(plan)["redistributions"]
    assert (moved["bytes"], moved["least_bytes"]) == (8 * 56 * 8, 8 * 7 * 8)
    assert "8.00x" in str(plan)


def test_every_view_of_generated_plans_adds_up_to_the_plan():
    campaign = Campaign(seed=8, kinds=("network",))
    for index in range(30):
        plan = campaign.case(index).plan()
        found, moved = document(plan), sum(event.bytes for event in plan.collectives)
        totals, traffic = found["totals"], np.array(found["traffic"]["bytes"])
        assert totals["seconds"] == pytest.approx(plan.cost)
        assert totals["bytes"] == moved >= totals["least_bytes"]
        assert traffic.sum() == pytest.approx(moved, abs=traffic.size)
        assert not traffic.diagonal().any()
        assert max(map(sum, zip(*found["memory"]["bytes"].values()))) == plan.memory
        cluster, lowered = sp.Cluster(**found["cluster"]), lower(plan.partition).instructions
        sent = [(x.move, x.reads[0]) for x in lowered if isinstance(x, Transfer)]
        seconds = sum(cost.move_seconds(m, x.shape, x.dtype.itemsize, cluster) for m, x in sent)
        assert plan.cost == pytest.approx(totals["compute_seconds"] + seconds, rel=1e-9, abs=0)
        times = [x["seconds"] for x in found["redistributions"]]
        assert times == sorted(times, reverse=True)
        text, page = sp.explain(plan).text(None), Parsed(sp.explain(plan).html()).text
        assert all(name in text and name in page for name in plan.strategies)


def test_halos_travel_between_neighbours_only():
    net = Convolution(((1, 1, 4, 1), (1, 1, 1, 1)))
    net.weight.requires_grad = False
    plan = sp.plan(net, normal(2, 8, 8, 8), devices=4, dataset_strategy="as_used")
    row = 2 * 8 * 8 * 8
    expected = row * (np.eye(4, k=1) + np.eye(4, k=-1))
    assert document(plan)["traffic"]["bytes"] == expected.tolist()


def test_many_ranks_share_the_cells_of_the_traffic_map():
    net, x = DenseStack(1, 64, 64, ways=(32, 8)), sp.initializer("zeros", (256, 64))
    plan = sp.plan(net, x, devices=256)
    traffic = document(plan)["traffic"]
    assert (traffic["ranks_per_cell"], np.shape(traffic["bytes"])) == (4, (64, 64))
    moved = sum(event.bytes for event in plan.collectives)
    assert np.sum(traffic["bytes"]) == pytest.approx(moved, rel=1e-3)


def test_a_printed_plan_has_hazards_and_costliest_edges_before_its_operators():
    text = str(marked_up_plan())
    assert text.index("Hazards") < text.index("Costliest edges") < text.index("Operators")
    assert "not been calibrated" in text
    assert "in   float64 8x32  [2@4, 4@1]" in str(megatron_plan())


def test_a_long_plan_prints_its_costliest_operators_and_counts_the_rest():
    text = sp.explain(megatron_plan()).text(top=1)
    assert "The 1 costliest of 3 operators" in text
    assert re.findall(r"^  (\w+)  (?:MatMul|ReLU)", text, re.M) == ["fc2"]


def test_names_with_markup_stay_text():
    plan = marked_up_plan()
    explanation = sp.explain(plan, against=megatron_plan())
    assert MARKUP + r"\x1b[2J\n\u202e" in explanation.text()
    assert "\x1b" not in explanation.text()
    page = Parsed(explanation.html())
    assert MARKUP in page.text
    assert "img" not in page.tags
    assert page.tags.count("script") == 1
    assert not any(name.startswith("on") for name, _ in page.attributes)


def test_the_page_refers_to_nothing_outside_itself():
    page = sp.explain(megatron_plan()).html()
    links = {value for name, value in Parsed(page).attributes if name in ("src", "href")}
    assert links == {"#operators"}
    assert "url(" not in page


def test_two_plans_are_compared_operator_by_operator():
    plain = sp.plan(Mlp(middle=((2, 4),)), normal(8, 16), devices=8, dataset_strategy="as_used")
    comparison = document(megatron_plan(), plain)["comparison"]
    assert comparison["totals"]["memory"] == plain.memory
    changes = {x["name"]: x for x in comparison["operators"]}
    assert changes["fc1"]["this"]["strategy"] == [[2, 1], [1, 4]]
    assert changes["fc1"]["other"]["strategy"] == [[8, 1], [1, 1]]
    assert changes["relu"]["this"]["bytes"] == 0 < changes["relu"]["other"]["bytes"]
    assert f"{megatron_plan().cost / plain.cost - 1:+.1%}" in str(
        sp.explain(megatron_plan(), plain)
    )
    assert "the same strategy" in str(sp.explain(plain, plain))


@pytest.mark.parametrize("net", [lambda x: x, ops.ReLU()])
@pytest.mark.parametrize("mode", ["stand_alone", "data_parallel", "auto_parallel"])
def test_a_plan_with_nothing_to_show_still_explains_itself(net, mode):
    explanation = sp.explain(sp.plan(net, normal(8, 2), devices=2, mode=mode))
    assert "0 collectives" in explanation.text()
    assert "0 collectives" in explanation.html()


def test_save_picks_the_format_from_the_name(tmp_path):
    explanation = sp.explain(megatron_plan())
    for suffix, start in (("HTML", "<!doctype"), ("json", "{"), ("txt", "Plan for 8 ranks")):
        explanation.save(tmp_path / f"plan.{suffix}")
        assert (tmp_path / f"plan.{suffix}").read_text("utf-8").startswith(start)
    with pytest.raises(ValueError, match=r"end it in \.html"):
        explanation.save(tmp_path / "plan.pdf")
    with pytest.raises(TypeError, match="explain takes plans"):
        sp.explain(Mlp())


def test_a_notebook_gets_the_page_in_a_sandbox():
    plan = marked_up_plan()
    frame = Parsed(plan._repr_html_())
    assert frame.tags == ["iframe"]
    assert {("sandbox", "allow-scripts"), ("srcdoc", sp.explain(plan).html())} <= frame.attributes


def cells(svg):
    """Each cell's row, column, label and tooltip."""
    found = [[*group] for group in ElementTree.fromstring(svg)]
    xs, ys = (sorted({float(rect.get(key)) for _, rect, _ in found}) for key in "xy")
    return [
        (ys.index(float(rect.get("y"))), xs.index(float(rect.get("x"))), label.text, tip.text)
        for tip, rect, label in found
    ]


def test_a_layout_draws_which_ranks_hold_which_slice():
    layout = sp.Mesh(dp=2, copy=2, tp=2).layout("tp", "dp")
    assert cells(drawing.draw(layout, (4, 6))) == [
        (0, 0, "0,2", "[0:2, 0:3] on rank 0,2"),
        (0, 1, "4,6", "[0:2, 3:6] on rank 4,6"),
        (1, 0, "1,3", "[2:4, 0:3] on rank 1,3"),
        (1, 1, "5,7", "[2:4, 3:6] on rank 5,7"),
    ]
    assert drawing.draw(layout) in layout._repr_html_()


def test_a_huge_layout_draws_its_first_slices_and_says_so():
    layout = sp.Mesh(a=64, b=64).layout("a", "b")
    assert len(cells(drawing.draw(layout))) == 256
    assert "the first 256 slices" in html.unescape(layout._repr_html_())


def test_an_exchange_among_thousands_of_ranks_is_explained_without_listing_its_pieces(monkeypatch):
    def net(x):
        return ops.ReLU().shard(((2, 2048),))(ops.ReLU().shard(((2048, 2),))(x))

    monkeypatch.setattr(sys.modules["simparallel.layout.routes"], "Piece", None)
    x = sp.initializer("zeros", (2048, 2048))
    plan = sp.plan(net, x, devices=4096, rules="any", dataset_strategy="as_used")
    found = document(plan)
    assert found["totals"]["seconds"] == pytest.approx(plan.cost)
    assert np.sum(found["traffic"]["bytes"]) == found["totals"]["bytes"] > 0.99 * 4 * 2048**2
