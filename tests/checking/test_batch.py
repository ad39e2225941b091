"""Marks that are judged together give what they would have given one by one."""

import traceback

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.bus import stacked
from simparallel.bus.stack import Stack
from simparallel.checking.batch import BatchedCheck
from simparallel.operators import REGISTRY
from simparallel.runtime import executor, turns
from simparallel.testing.campaign import Campaign
from tests.networks import normal


def summary(case):
    try:
        report = case.check()
    except sp.Inconclusive as error:
        report = error.report
    return str(report), report.worst_error, report.unproven, report.trace


@pytest.mark.parametrize("rules", ["mindspore", "any"])
def test_reports_do_not_depend_on_the_size_of_a_batch(monkeypatch, rules):
    cases = map(Campaign(0, options={"rules": rules}).case, range(40))
    cases = [case for case in cases if not case.illegal]
    accepted, accepts = [], BatchedCheck._accepts
    monkeypatch.setattr(
        BatchedCheck, "_accepts", lambda *x: accepted.append(accepts(*x)) or accepted[-1]
    )
    together = list(map(summary, cases))
    assert sum(accepted) > 120
    for size in 1, 5:
        monkeypatch.setattr(executor, "BATCH", size)
        assert list(map(summary, cases)) == together


def chain(x):
    x = ops.Square().shard(((4, 1),))(ops.Neg().shard(((4, 1),))(x))
    return ops.Tanh().shard(((1, 8),))(x)


def strike(monkeypatch, kind, fault):
    """Let `fault(stack)` replace the result of each kernel of this kind."""
    run = turns.run

    def faulty(step, held, buffers):
        done = run(step, held, buffers)
        if step.node.kind == kind:
            held[step.writes[0]] = fault(held[step.writes[0]])
        return done

    monkeypatch.setattr(turns, "run", faulty)


def one_replica_off(stack):
    block = np.concatenate([stack.block, np.nextafter(stack.block[-1:], np.inf)])
    return Stack(block, (*stack.rows[:-1], len(stack.block)))


def scaled(stack):
    return Stack(stack.block * (1 + 1e-12), stack.rows)


@pytest.mark.parametrize("fault", [one_replica_off, scaled])
@pytest.mark.parametrize("kind", ["Neg", "Square"])
def test_the_first_fault_is_blamed_and_not_a_move_that_it_spoils(monkeypatch, kind, fault):
    assert sp.check(chain, normal(8, 8), devices=8)
    strike(monkeypatch, kind, fault)
    with pytest.raises(sp.Mismatch, match=f"The result of {kind}"):
        sp.check(chain, normal(8, 8), devices=8)


@pytest.mark.parametrize(("faulty", "error"), [(True, sp.Mismatch), (False, ZeroDivisionError)])
def test_a_fault_is_reported_before_an_error_that_follows_it(monkeypatch, faulty, error):
    monkeypatch.setattr(REGISTRY["Tanh"], "kernel", lambda *_: 1 / 0)
    if faulty:
        strike(monkeypatch, "Square", scaled)
    with pytest.raises(error) as caught:
        sp.check(chain, normal(8, 8), devices=8)
    assert ("division by zero" in "".join(traceback.format_exception(caught.value))) != faulty


@pytest.mark.parametrize(
    ("kept", "error"), [(np.s_[:, :1], sp.Mismatch), (np.s_[:1], IndexError)], ids=["shape", "rows"]
)
def test_no_kernel_is_given_shards_that_a_move_has_cut_short(monkeypatch, kept, error):
    carry, ran = stacked.carry, []

    def short(collective, stack, buffers):
        result, size = carry(collective, stack, buffers)
        return Stack(result.block[kept].copy(), result.rows), size

    monkeypatch.setattr(stacked, "carry", short)
    strike(monkeypatch, "Tanh", lambda stack: ran.append(stack) or stack)
    with pytest.raises(error):
        sp.check(
            ops.Tanh().shard(((4, 1),)), normal(8, 8), devices=4, dataset_strategy="full_batch"
        )
    assert not ran


@pytest.mark.usefixtures("forget_definitions")
def test_a_users_kernel_is_not_given_a_wrong_value(monkeypatch):
    given = []
    after = sp.define_operator("After", "ab->ab", np.copy, kernel=lambda x: given.append(x) or x)
    assert sp.check(lambda x: after()(-x), normal(8, 8), devices=2, input_grads=False)
    assert given
    given.clear()
    strike(monkeypatch, "Neg", scaled)
    with pytest.raises(sp.Mismatch, match="The result of Neg"):
        sp.check(lambda x: after()(-x), normal(8, 8), devices=2, input_grads=False)
    assert not given
