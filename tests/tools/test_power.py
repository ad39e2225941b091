"""The tools that measure the generated tests still work. Their full runs are in the docs."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module


def test_every_seeded_bug_fits_the_source_and_is_different(tool):
    seeded = tool("seeded_bugs")
    bugs = [bug for area in seeded.BUGS.values() for bug in area]
    assert len({seeded.planted(bug) for bug in bugs}) == len({x.name for x in bugs}) >= 40
    assert len({x.name for x in bugs}) == len(bugs)


@pytest.mark.parametrize("name", ["blind_bugs", "earlier_bugs"])
def test_every_classed_bug_fits_the_source_and_is_different(tool, name):
    seeded, classed = tool("seeded_bugs"), tool(name)
    bugs = [bug for area in (*classed.SHARDED.values(), *classed.SHARED.values()) for bug in area]
    assert len({seeded.planted(bug) for bug in bugs}) == len({x.name for x in bugs}) == 30


def test_a_seeded_bug_is_caught(tool):
    seeded = tool("seeded_bugs")
    bug = next(x for x in seeded.BUGS["redistribution"] if x.name == "all-gather-in-reverse")
    assert seeded.hunt(bug, seeded.PACKAGE.parent, 0, 50).error == "Mismatch"


@pytest.mark.parametrize("error", ["TypingError", "NameError"])
def test_a_bug_that_cannot_run_does_not_count_as_caught(tool, monkeypatch, error):
    seeded = tool("seeded_bugs")
    monkeypatch.setattr(seeded, "fuzz", lambda *_: seeded.Catch(1, error))
    with pytest.raises(ValueError, match=f"cannot run .{error}"):
        seeded.hunt(seeded.BUGS["kernels"][0], seeded.PACKAGE.parent, 0, 1)


def test_every_bus_fault_that_changes_a_value_is_pinned_on_its_operator(tool, capsys):
    assert tool("bus_faults").main(["--cases", "16"]) == 0
    _, injected, pinned, *_ = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert int(injected) >= int(pinned) > 40
