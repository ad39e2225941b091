"""Long chains need no recursion, and memory grows no faster than the work."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn, ops


def test_a_chain_of_5000_operators_plans_runs_and_checks():
    def chain(x):
        for _ in range(2500):
            x = -x + 1
        return x

    x = np.arange(4.0)
    assert len(sp.plan(chain, x, devices=2).strategies) == 5000
    run = sp.simulate(chain, x, devices=2, input_grads=True)
    np.testing.assert_array_equal(run.output.full(), x)
    np.testing.assert_array_equal(run.input_grads[0].full(), np.ones(4))
    assert sp.check(chain, x, devices=2)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_failed_trace_leaves_the_cycle_collector_as_it_was(enabled):
    try:
        gc.enable() if enabled else gc.disable()
        with pytest.raises(ValueError, match="cannot take"):
            sp.simulate(lambda x: x @ x, np.ones((2, 3)))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def peak_bytes(batch, layers):
    net = nn.SequentialCell([nn.Dense(64, 64, activation=ops.ReLU()) for _ in range(layers)])
    x, optimizer = np.ones((batch, 64), np.float32), nn.Momentum(net.trainable_params(), 0.0, 0.9)
    tracemalloc.start()
    try:
        sp.simulate(net, x, devices=8, optimizer=optimizer, steps=3)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("larger", [(10240, 3), (1024, 30)], ids=["batch", "layers"])
def test_ten_times_the_work_takes_at_most_twelve_times_the_memory(larger):
    peak_bytes(1024, 3)  # loads the kernels
    assert 2 < peak_bytes(*larger) / peak_bytes(1024, 3) <= 12


def test_a_dropped_report_frees_its_input_at_once_and_a_kept_plan_stays_whole():
    def checked():
        x = np.arange(16.0).reshape(4, 4)
        return sp.check(lambda x: (x @ x).sum(), x, devices=2), weakref.ref(x)

    checked()  # compiling leaves frames that refer to anything
    gc.disable()
    try:
        report, held = checked()
        plan, trace = report.plan, report.trace
        del report
        assert [event.kind for event in plan.collectives] == [event.kind for event in trace] != []
        assert held() is not None
        del plan
        assert held() is None
    finally:
        gc.enable()


def test_a_dropped_report_leaves_the_collector_not_even_an_unused_gradient():
    def check():
        w = sp.Parameter(np.arange(16.0).reshape(4, 4), "w")
        assert sp.check(lambda x: x * w, np.eye(4), devices=2, input_grads=False)

    check()
    gc.collect()
    gc.disable()
    try:
        check()
        assert gc.collect() == 0
    finally:
        gc.enable()
