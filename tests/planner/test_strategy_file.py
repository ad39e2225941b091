"""Strategies are saved, edited and applied by name, and a bad file says where it is bad."""

import os
from pathlib import Path

import pytest

import simparallel as sp
from simparallel import nn, ops
from simparallel.frontend.layouts import Layout
from tests.networks import Mlp, megatron, normal

VERSION_1 = Path(__file__).with_name("fixtures") / "strategies-version-1.json"
TEXT = VERSION_1.read_text("utf-8")
EXPECTED = {"fc1": ((2, 1), (1, 4)), "relu": ((2, 4),), "fc2": ((2, 4), (4, 1))}


def plan(strategies, net=None, **options):
    return sp.plan(net or Mlp(), normal(8, 16), devices=8, strategies=strategies, **options)


def test_a_version_1_file_applies_and_is_saved_back_unchanged(tmp_path):
    loaded = plan(VERSION_1)
    assert loaded.strategies == EXPECTED
    assert "reduce_scatter" in {event.kind for event in loaded.collectives}
    loaded.save_strategies(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text("utf-8") == TEXT
    assert sp.check(Mlp(), normal(8, 16), devices=8, strategies=str(VERSION_1))


def test_a_searched_plan_is_reproduced_without_the_search(tmp_path):
    cluster = sp.Cluster(flops=1e8)
    searched = plan(None, mode="auto_parallel", cluster=cluster)
    searched.save_strategies(tmp_path / "found.json")
    again = plan(tmp_path / "found.json", cluster=cluster)
    assert (again.collectives, again.cost) == (searched.collectives, searched.cost)


def test_named_strategies_replace_those_in_the_code_and_leave_it_alone():
    net = megatron()
    assert plan({"relu": [[8, 1]]}, net).strategies == EXPECTED | {"relu": ((8, 1),)}
    assert plan(None, net).strategies == EXPECTED


def test_an_illegal_named_strategy_is_refused_like_any_other():
    with pytest.raises(sp.StrategyError, match="3 does not divide 8") as refusal:
        plan({"relu": ((3, 1),)})
    assert refusal.value.name == "relu"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_encoding_and_line_ending_reads_the_same(tmp_path, encoding, ending):
    path = tmp_path / "strategies.json"
    path.write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert plan(path).strategies == EXPECTED
    path.write_bytes(TEXT.replace("relu", "rélu").replace("\n", ending).encode(encoding))
    with pytest.raises(ValueError, match=r"line 6: .* named 'rélu'\. Did you mean 'relu'\?"):
        plan(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"relu"', '"fc1"', r"line 6: 'fc1' is given twice, first on line 5"),
        ('"relu"', '"fc\\u0031"', r"line 6: 'fc1' is given twice"),
        ('"out_strategy"', '"in_strategy"', r"line 7: 'in_strategy' is given twice"),
        ("[[2, 4]],", "[[2, 4]]", r"line 7, column 5: this is not valid JSON"),
        ("[[2, 4]],", "((2, 4),),", r"line 6, column 13: this is not valid JSON"),
        ("[[2, 4]],", "[2, 4],", r"line 6: the strategy of 'relu' must have one list"),
        ("[[2, 4]],", "[[2.0, 4]],", r"line 6: the strategy of 'relu'"),
        ("[[2, 4]],", "[[true, 4]],", r"line 6: the strategy of 'relu'"),
        ('"out_strategy"', '"out"', r"line 7: 'fc2' needs in_strategy and may have out_strategy"),
        ('"relu"', '"a {[:\\" b"', r"line 6: the network has no operator named .* include 'fc1'"),
        ('"version": 1', '"version": 2', r"line 3: this release reads version 1, not 2"),
        ('"version": 1', '"version": 1, "ranks": 8', r"line 3: the keys are .* not 'ranks'"),
        ("simparallel-strategies", "simparallel-plan", r'line 2: a strategies file has "format"'),
        (TEXT, "", r"line 1, column 1: this is not valid JSON"),
        (TEXT, "[]", r'line 1: a strategies file has "format"'),
        (TEXT, "[" * 100_000, r"nests too deeply"),
    ],
    ids=range(16),
)
def test_a_bad_file_names_the_place(tmp_path, old, new, message):
    path = tmp_path / "edited.json"
    path.write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=rf"edited\.json.*{message}"):
        plan(path)


def test_bytes_that_are_not_unicode_name_their_line(tmp_path):
    path = tmp_path / "edited.json"
    path.write_bytes(TEXT.replace("relu", "rélu").encode("latin-1"))
    with pytest.raises(ValueError, match="line 6: this is not UTF-8 or UTF-16"):
        plan(path)


def test_an_operator_that_follows_its_neighbours_takes_no_named_strategy():
    with pytest.raises(ValueError, match="takes no strategy"):
        sp.plan(nn.Flatten(), normal(8, 2, 2), devices=8, strategies={"Reshape": [[8, 1, 1]]})


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "kept.json"
    path.write_text(TEXT, "utf-8")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        plan(None).save_strategies(path)
    assert [*tmp_path.iterdir()] == [path]
    assert path.read_text("utf-8") == TEXT


def test_named_counts_replace_the_layouts_in_the_code(tmp_path):
    def laid_out():
        net, layout = Mlp(), Layout((2, 2, 2), ("a", "b", "c"))
        net.fc1.shard((layout("c", "a"), layout("a", "b")))
        return net

    edit, own = {"fc1": ((8, 1), (1, 1))}, plan(None, laid_out())
    assert plan(edit, laid_out()).collectives == plan(edit).collectives
    own.save_strategies(tmp_path / "own.json")
    assert plan(tmp_path / "own.json", laid_out()).collectives == own.collectives
    assert plan(tmp_path / "own.json").collectives != own.collectives


def test_an_out_strategy_that_the_search_did_not_read_is_saved_as_removed(tmp_path):
    net = Mlp()
    net.fc2.shard(((2, 4), (4, 1)), ((8, 1),))
    searched = plan(None, net, mode="auto_parallel")
    searched.save_strategies(tmp_path / "found.json")
    assert plan(tmp_path / "found.json", net).collectives == searched.collectives
    assert plan(searched.strategies, net).collectives != searched.collectives


def test_a_named_strategy_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="line 7: MindSpore ignores the out_strategy of 'fc2'"):
        plan(VERSION_1, mode="auto_parallel")

    def cast(x):
        return ops.Cast().shard(((1, 8),))(x, sp.float16)

    ((name, strategy),) = plan(None, cast, mode="auto_parallel").strategies.items()
    with pytest.raises(ValueError, match="follows its neighbours in semi_auto_parallel"):
        plan({name: strategy}, cast)
