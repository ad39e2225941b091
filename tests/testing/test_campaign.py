"""A seeded slice of the campaign that `simparallel fuzz` runs."""

import ml_dtypes
import numpy as np
import pytest

import simparallel as sp
from simparallel.bus.bus import KINDS
from simparallel.operators import REGISTRY
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases import catalogue
from simparallel.testing.coverage import FEATURES, SPLIT_KINDS

CORE = ("MatMul", "Conv2D", "BatchNorm", "LayerNorm", "MaxPool", "ReLU", "Add", "ReduceMean")


@pytest.fixture(scope="module")
def tally():
    return Campaign(seed=1).run(range(600))


def test_no_case_fails(tally):
    assert tally.failures == []
    assert tally.verdicts["checked"] > 0.9 * tally.cases
    assert tally.verdicts["refused"] == 600 // 25


def test_every_operator_collective_and_kind_of_split_is_reached(tally):
    assert {kind.__name__ for kind in catalogue.enrolled()} <= set(tally.operators)
    assert (set(tally.collectives), set(tally.splits)) == (set(KINDS), set(SPLIT_KINDS))
    assert tally.communicating >= 0.8 * tally.cases


def test_every_kind_of_size_data_and_training_is_reached(tally):
    assert set(tally.features) == set(FEATURES)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_no_case_fails_in_its_own_precision(dtype):
    tally = Campaign(2, CORE, dtype=dtype, options={"precision": "native"}).run(range(40))
    assert tally.failures == []
    assert tally.verdicts["checked"] > 0


@pytest.mark.parametrize("mode", ["auto_parallel", "data_parallel"])
def test_cases_are_legal_in_other_modes(mode):
    options = {"mode": mode, "rules": "mindspore"}
    tally = Campaign(3, CORE, ("operator", "network"), options=options).run(range(20))
    assert (tally.failures, tally.cases) == ([], 20)


def test_networks_have_branches_and_shared_parameters():
    campaign, shared = Campaign(0, CORE, ("network",)), set()
    for index in range(30):
        steps = campaign.case(index).blueprint.steps
        uses = [name for step in steps for name in set(step.inputs) if isinstance(name, str)]
        shared |= {name[0] for name in uses if uses.count(name) > 1}
        assert len(steps) <= 12
    assert shared >= {"t", "w"}


def test_a_case_depends_on_its_seed_and_index_alone():
    first, again, other = Campaign(5), Campaign(5), Campaign(6)
    again.case(3)
    assert first.case(7).script() == again.case(7).script() != other.case(7).script()


def test_a_script_checks_the_very_same_network_and_data(monkeypatch):
    def described(net, *inputs, optimizer=None, steps=1, randomize, seed, **options):
        planned = {key: value for key, value in options.items() if key != "precision"}
        graph = sp.plan(net, *inputs, optimizer=optimizer, **planned).partition.graph
        nodes = [(x.name, repr(x.op), x.strategy, x.out_strategy) for x in graph.nodes]
        data = [leaf.load().tobytes() for leaf in graph.leaves]
        raise StopIteration(nodes, data, steps, randomize, seed, options)

    monkeypatch.setattr(sp, "check", described)
    monkeypatch.setattr(sp.api, "check", described)
    singles, networks = Campaign(kinds=("operator",)), Campaign(kinds=("network",))
    count = len(catalogue.enrolled())
    for case in [*map(singles.case, range(count)), *map(networks.case, range(40))]:
        with pytest.raises(StopIteration) as printed:
            exec(case.script(), {})
        with pytest.raises(StopIteration) as own:
            case.check()
        assert printed.value.args == own.value.args, case


def test_a_failing_network_shrinks_to_the_operator_at_fault(monkeypatch):
    kernel = REGISTRY["ReduceMean"].kernel

    def by_local_count(op, x, out, at):
        kernel(op, x, out, at)
        out *= op.count(at.shape(0)) / max(op.count(x.shape), 1)

    monkeypatch.setattr(REGISTRY["ReduceMean"], "kernel", by_local_count)
    campaign = Campaign(0, ("ReduceMean", "MatMul", "ReLU", "Add"), ("network",))
    failure = max(campaign.run(range(12)).failures, key=lambda x: len(x.script))
    shrunk = campaign.shrink(failure)
    assert failure.script.count("= ops.") > 3
    assert shrunk.script.count("= ops.") == 1
    with pytest.raises(sp.Mismatch, match="2 times the unsharded value"):
        exec(shrunk.script, {})


def test_an_illegal_strategy_that_is_accepted_is_a_failure(monkeypatch):
    campaign = Campaign(0, ("ReLU",), ("illegal",))
    with monkeypatch.context() as patch:
        patch.setattr("simparallel.planner.strategy.refusals", lambda *_: iter(()))
        assert len(campaign.run(range(20)).failures) == 20
    monkeypatch.setattr(sp.api, "check", lambda *_, **__: True)
    (failure,) = campaign.run([0]).failures
    assert failure.message.startswith("An illegal strategy was accepted")
