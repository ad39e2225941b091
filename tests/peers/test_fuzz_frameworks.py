"""The fuzzer on real DTensor and JAX, with faults that are seeded in the functions here."""

import contextlib
import json
import multiprocessing.forkserver
import os
import runpy

import jax
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import UnsatisfiedAssumption
from jax.experimental.custom_partitioning import custom_partitioning

import simparallel as sp
from docs.examples import fuzz_your_own
from simparallel.cli import main
from simparallel.frameworks import isolation
from simparallel.frameworks.framework import FRAMEWORKS, Crashed
from simparallel.frameworks.strategies import cases, check

X = np.random.default_rng(0).standard_normal((4, 6))


@pytest.fixture(scope="module", autouse=True)
def both_frameworks_are_imported_once():
    multiprocessing.forkserver._forkserver._stop()  # an earlier test may have started it
    parts = [x.module(part) for x in FRAMEWORKS.values() for part in ("runner", "catalogue")]
    isolation.preload(parts)
    multiprocessing.forkserver.ensure_running()


def fuzz(against, function, *examples, known=None, count=30, check=check):
    @settings(
        deadline=None,
        max_examples=count,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(cases(against, function, *examples, devices=2))
    def test(case):
        check(case, known)

    test()


def require_failing_script(message, tmp_path):
    script = message[message.index("import ") :]
    assert len(script.splitlines()) < 20 and "simparallel" not in script
    (tmp_path / "script.py").write_text(script)
    with contextlib.closing(isolation.Isolated("os:getpid")) as process:
        process.call(f"{__name__}:{run_script.__name__}", tmp_path / "script.py")


def run_script(path):
    with pytest.raises(Exception, match=r"not close|Not equal to tolerance"):
        runpy.run_path(str(path))


def test_a_wrong_sharding_rule_is_named_and_is_no_failure_once_it_is_known(tmp_path):
    with pytest.raises(sp.Mismatch) as raised:
        fuzz("dtensor", fuzz_your_own.centre, X)
    assert raised.value.cause == "dtensor: example.centre"
    require_failing_script(str(raised.value), tmp_path)
    fuzz("dtensor", fuzz_your_own.centre, X, known=fuzz_your_own.KNOWN, count=30)


def scaled_softmax(x, w, scale):
    return (x @ w * scale).softmax(-1)


def test_a_right_function_passes_with_its_gradients():
    fuzz("dtensor", scaled_softmax, X, torch.linspace(-1, 1, 18).reshape(6, 3), 0.5, count=10)


def refuses_shards(x):
    if type(x) is not torch.Tensor:
        raise NotImplementedError
    return x + 1


def test_a_case_that_is_refused_does_not_count_as_a_pass():
    def rejects(case, known):
        with pytest.raises(UnsatisfiedAssumption):
            check(case, known)

    fuzz("dtensor", refuses_shards, X, count=2, check=rejects)


def aborts_on_shards(x):
    if type(x) is not torch.Tensor:
        os.abort()
    return x + 1


def test_a_crash_fails_the_test_and_not_its_process():
    with pytest.raises(Crashed, match="Cause: dtensor: a crash in aborts_on_shards"):
        fuzz("dtensor", aborts_on_shards, X, count=1)


def noisy(x):
    return x + torch.rand_like(x)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("torch", noisy, X), ValueError, "against"),
        (("dtensor", noisy, X), ValueError, "draws random numbers"),
        (("dtensor", scaled_softmax, X, X, 1), RuntimeError, "cannot be multiplied"),
        (("dtensor", lambda x: x, X), TypeError, "a name at the top level"),
        (("dtensor", noisy, object()), TypeError, "Example 0"),
        (("dtensor", noisy, 1), ValueError, "at least one array"),
    ],
)
def test_a_mistake_is_raised_where_the_strategy_is_made(arguments, error, words):
    with pytest.raises(error, match=words):
        cases(*arguments)


@custom_partitioning
def local_cumsum(x):
    return jax.numpy.cumsum(x, 0)


def _on_each_shard(mesh, operands, result):
    return mesh, local_cumsum.fun, result.sharding, (result.sharding,)


local_cumsum.def_partition(_on_each_shard, sharding_rule="i j -> i j")


def running_total(x):
    return local_cumsum(jax.lax.stop_gradient(x))


def test_a_wrong_partitioning_in_jax_prints_a_script_that_shows_it(tmp_path):
    with pytest.raises(sp.Mismatch, match="Cause: jax: running_total") as raised:
        fuzz("jax", running_total, X)
    require_failing_script(str(raised.value), tmp_path)


def test_a_campaign_groups_its_failures_and_can_remember_them(tmp_path, capsys):
    known, report = tmp_path / "known", tmp_path / "report"
    command = ["fuzz", "--against", "dtensor", "--operators", "mse_loss", "--cases", "12"]
    command += ["--devices", "2", "--keep-going", "--known", str(known), "--json", str(report)]
    assert main([*command, "--remember"]) == 1
    found = json.loads(report.read_text())
    assert (found["version"], found["cases"]) == (1, 12)
    failure = found["failures"][0]
    assert "mse_loss" in failure["operator"] and "mse_loss(x0, x1" in failure["arguments"]
    assert capsys.readouterr().out.count(f"\n{failure['cause']}\n") == 1
    assert failure["cause"] in known.read_text().splitlines()


def test_a_jax_campaign_does_not_depend_on_the_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("simparallel.cli.fuzz._CHUNK", 2)
    for jobs in "12":
        command = ["fuzz", "--against", "jax", "--operators", "transpose", "--kind", "operator"]
        assert main([*command, "--cases", "4", "--jobs", jobs, "--json", str(tmp_path / jobs)]) == 0
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def test_an_unknown_operator_is_a_mistake(capsys):
    assert main(["fuzz", "--against", "jax", "--operators", "transpos"]) == 2
    assert "Did you mean transpose" in capsys.readouterr().err
