import json
import logging
import multiprocessing
import sys
from collections import Counter

import pytest

import simparallel as sp
from simparallel.cli import main
from simparallel.operators import REGISTRY
from simparallel.testing.campaign import Campaign, Tally

FEW = ["fuzz", "--cases", "45", "--operators", "MatMul,ReLU"]


def test_a_clean_campaign_shows_its_coverage(capsys):
    assert main([*FEW, "--rules", "any"]) == 0
    out = capsys.readouterr().out
    for words in ("all_reduce", "uneven shards", "MatMul", "45 cases:", "communicate"):
        assert words in out


def test_the_result_does_not_depend_on_the_jobs(tmp_path):
    for jobs in "12":
        assert main([*FEW, "--jobs", jobs, "--json", str(tmp_path / jobs)]) == 0
    one, two = (json.loads((tmp_path / jobs).read_text()) for jobs in "12")
    assert one == two
    assert (one["version"], one["cases"], one["failures"]) == (1, 45, [])


def test_a_failure_gives_a_reproducer_and_status_1(monkeypatch, capsys):
    kernel = REGISTRY["MatMul"].kernel

    def doubling(op, a, b, out):
        kernel(op, a, b, out)
        out *= 2

    monkeypatch.setattr(REGISTRY["MatMul"], "kernel", doubling)
    assert main(FEW) == 1
    out = capsys.readouterr().out
    script = out[out.index("import numpy") :]
    with pytest.raises(sp.Mismatch, match="2 times the unsharded value"):
        exec(script, {})
    monkeypatch.undo()
    exec(script, {})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--cases", "0"], "cases"),
        (["--jobs", "0"], "jobs"),
        (["--operators", "Matmul"], "no operator named 'Matmul'"),
        (["--operators", ","], "at least one"),
        (["--devices", "0"], "devices"),
        (["--devices", "6", "--rules", "mindspore"], "cannot run on 6"),
        (["--kind", "illegal", "--operators", "Reshape"], "take no strategy"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--known", "causes.txt"], "need --against"),
        (["--against", "jax", "--rules", "any"], "for our own engine"),
        (["--against", "jax", "--kind", "illegal"], "for our own engine"),
        (["--against", "jax", "--devices", "0"], "devices"),
        (["--against", "jax", "--devices", "1"], "nothing is sharded"),
        (["--against", "jax", "--known", "a", "--remember", "--json", "./a"], "would overwrite"),
        (["--against", "jax", "--remember"], "needs --known"),
        (["--against", "jax", "--known", "no_such_file.txt"], "no_such_file.txt"),
    ],
)
def test_a_mistake_is_no_failing_case(capsys, arguments, words):
    assert main(["fuzz", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers see the patch")
def test_a_long_campaign_uses_every_core_and_says_once_that_it_compiles(monkeypatch, capsys):
    def run(campaign, cases, stop_early):
        logging.getLogger("simparallel.kernels").info("compiling")
        both.wait(60)
        return Tally(Counter(checked=len(cases)))

    both = multiprocessing.Barrier(2)
    monkeypatch.setenv("SIMPARALLEL_THREADS", "2")
    monkeypatch.setattr(Campaign, "run", run)
    assert main(["fuzz", "--cases", "200"]) == 0
    out = capsys.readouterr().out
    assert "200 cases: 200 checked" in out
    assert out.count("Compiling kernels") == 1
