"""The fuzzer on real DTensor and JAX, with faults that are seeded in the functions here."""

import contextlib
import json
import multiprocessing.forkserver
import os
import runpy
from unittest.mock import Mock

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import UnsatisfiedAssumption
from jax.experimental.custom_partitioning import custom_partitioning

import simparallel as sp
from docs.examples import fuzz_your_own
from simparallel.cli import main
from simparallel.frameworks import isolation
from simparallel.frameworks.campaign import all_numbered
from simparallel.frameworks.case import Case, Operand, Placing, Step
from simparallel.frameworks.drawing import Scope
from simparallel.frameworks.examiner import Examiner, SeparateRanks
from simparallel.frameworks.framework import FRAMEWORKS, Crashed
from simparallel.frameworks.own import OwnFunction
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
    def as_known_and_as_new(case, _):
        try:
            check(case, fuzz_your_own.KNOWN)
        except sp.Mismatch:
            pytest.fail("A known cause failed.")
        check(case)

    with pytest.raises(sp.Mismatch) as raised:
        fuzz("dtensor", fuzz_your_own.centre, X, check=as_known_and_as_new)
    assert raised.value.cause == "dtensor: example.centre"
    require_failing_script(str(raised.value), tmp_path)


def by_rows(call, function=None, *, backward=False):
    """A case on two ranks, which may call a function of this file."""
    rows = Operand(X, Placing(((sp.Strided("dp", 1),), ())), differentiated=True)
    origin = function and OwnFunction(function, [X]).origin
    steps = (Step("call", f"y = {call}"),)
    return Case("dtensor", sp.Mesh(dp=2), rows, steps, rows if backward else None, origin)


@pytest.fixture(scope="module")
def verdict():
    with contextlib.closing(SeparateRanks(FRAMEWORKS["dtensor"])) as separate:
        examiner = Examiner(FRAMEWORKS["dtensor"], 2, separate)
        with contextlib.closing(examiner.process):
            yield lambda case: examiner.examine(case, ()).outcome.verdict


def test_a_shared_choice_serves_only_the_same_call(verdict):
    for dim in (1, 0):  # a keyword-only argument, on which the choice depends
        assert verdict(by_rows(f"$t0.sort(dim={dim}, stable=True)[0]")) == "checked"


def test_a_search_that_would_take_minutes_is_given_up(verdict):
    assert verdict(by_rows("torch._chunk_cat([$t0] * 7, 0, 2)")) == "too large"
    assert verdict(by_rows("$t0 + 1")) == "checked"


def rolled(x):
    if type(x) is torch.Tensor:
        return x.roll(2, 0)
    other, theirs = 1 - dist.get_rank(), torch.empty_like(x.to_local())
    halves = [dist.P2POp(dist.isend, x.to_local(), other), dist.P2POp(dist.irecv, theirs, other)]
    for work in dist.batch_isend_irecv(halves):
        work.wait()
    return x.from_local(theirs, x.device_mesh, x.placements)


def test_ranks_can_send_to_each_other(verdict):
    assert verdict(by_rows("rolled($t0)", rolled)) == "checked"


def waits_alone(x):
    if type(x) is not torch.Tensor and dist.get_rank() == 1:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.empty(1), 0)])
    return x


def test_ranks_that_wait_for_ever_are_a_crash(verdict):
    assert verdict(by_rows("waits_alone($t0)", waits_alone)) == "crashed"
    assert verdict(by_rows("$t0 + 1")) == "checked"


def test_a_result_that_was_never_written_is_not_drawn():
    call = "torch.grid_sampler_3d($t0.view(1, 1, 2, 3, 4), $t0.view(1, 2, 2, 2, 3), {}, 0, False)"
    outputs = FRAMEWORKS["dtensor"].runner().outputs
    assert np.isfinite(outputs(by_rows(call.format(0)))[""]).all()
    assert np.isnan(outputs(by_rows(call.format(3)))[""]).all()
    assert not torch.are_deterministic_algorithms_enabled()


def test_no_float_is_cast_to_an_integer_type_that_cannot_hold_it():
    drawn = all_numbered(Scope("dtensor", ("byte",), "operator", dtype=np.float64), 0, range(20))
    assert len(drawn) > 10
    assert all(case.first.array.min() >= 0 for case in drawn.values())


def own_part(x):
    return x if type(x) is torch.Tensor else x.to_local()


def test_a_shard_that_is_returned_as_the_whole_fails_though_its_gradient_is_refused(verdict):
    assert verdict(by_rows("own_part($t0)", own_part, backward=True)) == "failed"


def scaled_softmax(x, w, scale):
    return (x @ w * scale).softmax(-1)


def test_a_right_function_passes_with_its_gradients():
    fuzz("dtensor", scaled_softmax, X, torch.linspace(-1, 1, 18).reshape(6, 3), 0.5, count=6)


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
        (("dtensor", None, X), TypeError, "need a function"),
        (("dtensor", noisy, 1), ValueError, "at least one array"),
    ],
)
def test_a_mistake_is_raised_where_the_strategy_is_made(arguments, error, words):
    with pytest.raises(error, match=words):
        cases(*arguments)


def test_one_operator_may_be_named_without_a_list():
    with pytest.raises(ValueError, match="no operator named 'transpos'"):
        cases("jax", operators="transpos")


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
    command = ["fuzz", "--against", "dtensor", "--operators", "mse_loss", "--cases", "6"]
    command += ["--devices", "2", "--kind", "operator", "--keep-going", "--json", str(report)]
    assert main([*command, "--known", str(known), "--remember"]) == 1
    found = json.loads(report.read_text())
    assert (found["version"], found["cases"]) == (1, 6)
    failure = found["failures"][0]
    assert "mse_loss" in failure["operator"] and "mse_loss(x0, x1" in failure["arguments"]
    assert capsys.readouterr().out.count(f"\n{failure['cause']}\n") == 1
    assert failure["cause"] in known.read_text().splitlines()


def test_operators_whose_examples_are_for_a_wrapper_are_reached(tmp_path):
    names = ["where", "einsum", "nn.functional.embedding"]
    command = ["fuzz", "--against", "dtensor", "--operators", ",".join(names), "--cases", "12"]
    main([*command, "--devices", "2", "--keep-going", "--json", str(tmp_path / "report")])
    assert set(json.loads((tmp_path / "report").read_text())["operators"]) == set(names)


def test_a_jax_campaign_does_not_depend_on_the_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr("simparallel.cli.fuzz._CHUNK", 2)
    for jobs in "12":
        command = ["fuzz", "--against", "jax", "--operators", "transpose", "--kind", "operator"]
        assert main([*command, "--cases", "4", "--jobs", jobs, "--json", str(tmp_path / jobs)]) == 0
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def test_a_scalar_in_bfloat16_is_checked_and_not_taken_for_a_refusal():
    rows = Operand(X.astype(jax.numpy.bfloat16), Placing(((sp.Strided("dp", 1),), ())))
    case = Case("jax", sp.Mesh(dp=2), rows, (Step("max", "y = $t0.max()"),))
    examiner = Examiner(FRAMEWORKS["jax"], 2, SeparateRanks(FRAMEWORKS["jax"]))
    with contextlib.closing(examiner.process):
        assert examiner.examine(case, ()).outcome.verdict == "checked"


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_a_jax_script_passes_if_only_the_rounding_differs(dtype, tmp_path):
    values = np.random.default_rng(0).standard_normal((64, 40)).astype(dtype)
    rows = Operand(values, Placing(((sp.Strided("dp", 1),), ())))
    case = Case("jax", sp.Mesh(dp=2), rows, (Step("matmul", "y = $t0.T @ $t0 / 64"),))
    (tmp_path / "script.py").write_text(FRAMEWORKS["jax"].runner().script(case))
    with contextlib.closing(isolation.Isolated("os:getpid")) as process:
        assert process.call(f"{__name__}:{passes.__name__}", tmp_path / "script.py")


def passes(path):
    return "sharded" in runpy.run_path(str(path))


def test_an_unknown_operator_is_a_mistake(capsys):
    assert main(["fuzz", "--against", "jax", "--operators", "transpos"]) == 2
    assert "Did you mean transpose" in capsys.readouterr().err


@pytest.mark.parametrize(("bus", "jobs"), [("simulated", 3), ("mpi", 1)])
def test_a_long_campaign_takes_a_process_for_each_core_unless_mpi_deals(monkeypatch, bus, jobs):
    monkeypatch.setenv("SIMPARALLEL_THREADS", "3")
    monkeypatch.setattr("simparallel.cli.fuzz.processes", Mock(**{"world.return_value.index": 0}))
    monkeypatch.setattr("simparallel.cli._against.Campaign", made := Mock(side_effect=ValueError))
    main(["fuzz", "--against", "dtensor", "--bus", bus])
    assert made.call_args.args[-1] == jobs
