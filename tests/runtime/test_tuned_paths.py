"""The generated checks again, with every size threshold so low that small cases cross it."""

import threading

import numpy as np
import pytest

import simparallel as sp
from simparallel.bus import collectives, stacked
from simparallel.checking import bands, shards, stacks
from simparallel.host import buffers, threads
from simparallel.kernels import shifted, tiles
from simparallel.kernels.products import panels, registers
from simparallel.models import ConvNet
from simparallel.operators import conv as convolutions
from simparallel.planner import program, propagate, strategy
from simparallel.runtime import turns
from simparallel.testing.campaign import Campaign
from simparallel.tracing.job import flatten
from tests.operators.test_every_operator import checks

TUNED = ["AvgPool", "BatchNorm", "BiasAdd", "Conv2D", "LayerNorm", "MatMul", "MaxPool", "ReduceMax"]


def lower_thresholds(monkeypatch):
    """Also fills each pooled buffer with NaN, so that an element that is never written shows."""
    monkeypatch.setenv("SIMPARALLEL_THREADS", "3")
    monkeypatch.setattr(threads, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(threads, "WORTH_THE_GIL", 0)
    monkeypatch.setattr(buffers, "POOLED", 1)
    monkeypatch.setattr(collectives, "CHUNK", 7)
    monkeypatch.setattr(program, "SMALL", 0)
    monkeypatch.setattr(stacked, "MOST_ELEMENTS", 0)
    monkeypatch.setattr(stacks, "MOST_ELEMENTS", 0)
    monkeypatch.setattr(shards, "_KEPT", 0)
    monkeypatch.setattr(bands, "BAND", 1)
    monkeypatch.setattr(bands, "LARGE", 0)
    empty = buffers.Buffers.empty

    def spoilt(self, shape, dtype):
        array = empty(self, shape, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF)
        return array

    monkeypatch.setattr(buffers.Buffers, "empty", spoilt)


@pytest.mark.parametrize("name", TUNED)
def test_operators_match_the_reference_on_threads_tiles_and_reused_buffers(name, monkeypatch):
    lower_thresholds(monkeypatch)
    monkeypatch.setattr(tiles, "TILE", 6)
    monkeypatch.setattr(tiles, "SLAB", 400)
    monkeypatch.setattr(convolutions, "_PATCHES", 500)
    monkeypatch.setattr(convolutions, "_POSITIONS", 1)
    options = {"devices": 6, "rules": "any"}
    reports = [x for seed in range(4, 10) for x in checks(name, seed, np.float64, 2, **options)]
    assert reports
    assert all(reports)


@pytest.mark.parametrize("rules", ["mindspore", "any"])
def test_generated_cases_match_the_reference_on_the_paths_of_large_ones(rules, monkeypatch):
    lower_thresholds(monkeypatch)
    verdicts, judge = [], bands.errors
    monkeypatch.setattr(bands, "errors", lambda *x: verdicts.append(judge(*x)) or verdicts[-1])
    tally = Campaign(0, options={"rules": rules}).run(range(120))
    assert not tally.failures
    assert tally.verdicts["checked"] > 90
    assert sum(map(bool, verdicts)) > 100


def test_generated_convolutions_match_the_reference_as_shifted_products(monkeypatch):
    taken, forward = [], shifted.forward
    monkeypatch.setattr(shifted, "forward", lambda *x: taken.append(forward(*x)) or taken[-1])
    monkeypatch.setattr(shifted, "LEAST", (1, 1, 1, 1))
    monkeypatch.setattr(shifted, "WIDENING", 1)
    monkeypatch.setattr(tiles, "TILE", 40)
    monkeypatch.setattr(tiles, "SLAB", 2000)
    monkeypatch.setattr(registers, "suffice", lambda: True)
    assert not Campaign(0, ("Conv2D",), options={"rules": "any"}).run(range(100)).failures
    assert sum(taken) > 20


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", ["MatMul", "Conv2D"])
def test_generated_products_match_the_reference_in_panels(monkeypatch, name, dtype):
    forms, cut = [], panels._strided
    monkeypatch.setattr(panels, "_strided", lambda *x: forms.append(x[-1]) or cut(*x))
    monkeypatch.setattr(panels, "LEAST", (1, 1, 1, 1))
    monkeypatch.setattr(panels, "BLOCK", (2, 3, 4))
    monkeypatch.setattr(tiles, "TILE", 12)
    monkeypatch.setattr(tiles, "SLAB", 400)
    monkeypatch.setattr(registers, "suffice", lambda: True)
    campaign = Campaign(0, (name,), dtype=dtype, options={"precision": "native"})
    assert not campaign.run(range(60)).failures
    both = {(1, 1)} if name == "MatMul" else set()
    assert {form[:2] for form in forms} == {(0, 0), (0, 1), (1, 0)} | both
    assert len(forms) > 100


def test_generated_products_of_few_rows_match_the_reference_when_they_share_a_factor(monkeypatch):
    turns, share = [], panels._sharing
    monkeypatch.setattr(panels, "_sharing", lambda *x: turns.append(len(x[0])) or share(*x))
    monkeypatch.setattr(panels, "FEW_ROWS", (1, 1, 1, 1))
    monkeypatch.setattr(panels, "CALL", 1)
    monkeypatch.setattr(registers, "suffice", lambda: True)
    assert not Campaign(0, ("MatMul",)).run(range(60)).failures
    assert sum(count > 1 for count in turns) > 20


@pytest.mark.parametrize(("ta", "tb"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_matmul_that_is_large_enough_for_panels_is_exact_on_integers(monkeypatch, dtype, ta, tb):
    monkeypatch.setattr(registers, "suffice", lambda: True)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(402, 530), (530, 331)])
    product = sp.ops.MatMul(ta, tb).shard(((1, 2) if ta else (2, 1), (1, 1)))
    run = sp.simulate(product, a.T if ta else a, b.T if tb else b, devices=2)
    np.testing.assert_array_equal(run.output.full(), a @ b)


def bits_of(x):
    """IEEE 754 leaves the sign of a NaN open, and NumPy's loops differ in it."""
    return (np.where(np.isnan(x), x.dtype.type("nan"), x) if x.dtype.kind == "f" else x).tobytes()


def results(case):
    run = case.simulate()
    arrays = [*flatten(run.output), *run.grads.values(), *run.params.values()]
    return run.trace, [[(x.shape, bits_of(x)) for x in array.shards] for array in arrays]


def legal_cases(count, **options):
    cases = map(Campaign(0, options=options).case, range(count))
    return [case for case in cases if not case.illegal]


def test_ranks_that_run_in_turn_give_the_bits_of_ranks_that_run_one_by_one(monkeypatch):
    cases = legal_cases(100)
    taken, run = [], turns.run
    monkeypatch.setattr(turns, "run", lambda *x: taken.append(run(*x)) or taken[-1])
    in_turn = list(map(results, cases))
    monkeypatch.setattr(turns, "run", lambda *_: False)
    monkeypatch.setattr(stacked, "MOST_ELEMENTS", 0)
    assert list(map(results, cases)) == in_turn
    assert sum(taken) > 100


def test_a_plan_does_not_depend_on_the_plans_made_before_it(monkeypatch):
    def layouts(case):
        placements = case.plan().partition.placements
        return {node.name: (x.inputs, x.outputs) for node, x in placements.items()}

    cases = legal_cases(150, devices=8) + legal_cases(150, devices=12, rules="any")
    remembered = list(map(layouts, cases))
    assert len(propagate._INHERITED) > 100
    monkeypatch.setattr(propagate._INHERITED, "get", lambda key: None)
    assert list(map(layouts, cases)) == remembered


def test_a_strategy_that_was_legal_is_refused_for_a_size_that_it_does_not_divide():
    negate = sp.ops.Neg().shard(((4, 2),))
    assert sp.plan(negate, np.zeros((8, 6)), devices=8)
    assert strategy._SOUND
    with pytest.raises(sp.StrategyError, match="4 does not divide 6"):
        sp.plan(negate, np.zeros((6, 8)), devices=8)


def test_threads_and_reused_buffers_change_no_bit(monkeypatch):
    net, x = ConvNet(), np.random.default_rng(0).standard_normal((8, 3, 16, 16), np.float32)
    optimizer = sp.nn.Momentum(net.trainable_params(), 0.01, 0.9)

    def bits():
        simulation = sp.Simulation(net, x, devices=8, optimizer=optimizer)
        runs = [simulation.step() for _ in range(3)]  # earlier runs must outlive later steps
        return [{name: x.full().tobytes() for name, x in run.params.items()} for run in runs]

    monkeypatch.setenv("SIMPARALLEL_THREADS", "1")
    plain = bits()
    lower_thresholds(monkeypatch)
    assert bits() == plain


def test_a_buffer_is_reused_only_when_no_view_of_it_is_left():
    pool, form = buffers.Buffers(), ((buffers.POOLED,), np.dtype(np.uint8))
    view = pool.empty(*form)[8:]
    address, other = view.ctypes.data - 8, pool.empty(*form)
    assert not np.shares_memory(view, other)
    del view
    assert pool.empty(*form).ctypes.data == address


def test_an_error_on_another_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("SIMPARALLEL_THREADS", "2")
    both = threading.Barrier(2, timeout=60)

    def task():
        both.wait()
        if threading.current_thread().name.startswith("simparallel"):
            raise ValueError("from the pool")

    with pytest.raises(ValueError, match="from the pool"):
        threads.run_all(task, [(), ()], 1 << 30)


def test_an_untouched_context_gives_the_settings_of_one_that_is_set_to_its_defaults():
    untouched = sp.context._settings()
    try:
        sp.context.set_auto_parallel_context(device_num=1)
        assert sp.context._settings() == untouched
    finally:
        sp.context.reset_auto_parallel_context()
