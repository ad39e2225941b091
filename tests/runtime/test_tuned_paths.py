"""The generated checks again, with every size threshold so low that small cases cross it."""

import threading

import numpy as np
import pytest

import simparallel as sp
from simparallel.bus import collectives
from simparallel.host import buffers, threads
from simparallel.kernels import conv
from simparallel.models import ConvNet
from simparallel.operators import conv as convolutions
from tests.operators.test_every_operator import checks

TUNED = ["AvgPool", "BatchNorm", "BiasAdd", "Conv2D", "LayerNorm", "MatMul", "MaxPool", "ReduceMax"]


def lower_thresholds(monkeypatch):
    """Also fills each pooled buffer with NaN, so that an element that is never written shows."""
    monkeypatch.setenv("SIMPARALLEL_THREADS", "3")
    monkeypatch.setattr(threads, "WORTH_A_THREAD", 0)
    monkeypatch.setattr(threads, "WORTH_THE_GIL", 0)
    monkeypatch.setattr(buffers, "POOLED", 1)
    monkeypatch.setattr(collectives, "_CHUNK", 7)
    empty = buffers.Buffers.empty

    def spoilt(self, shape, dtype):
        array = empty(self, shape, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF)
        return array

    monkeypatch.setattr(buffers.Buffers, "empty", spoilt)


@pytest.mark.parametrize("name", TUNED)
def test_operators_match_the_reference_on_threads_tiles_and_reused_buffers(name, monkeypatch):
    lower_thresholds(monkeypatch)
    monkeypatch.setattr(conv, "TILE", 6)
    monkeypatch.setattr(conv, "SLAB", 400)
    monkeypatch.setattr(convolutions, "_PATCHES", 500)
    options = {"devices": 6, "rules": "any"}
    reports = [x for seed in range(4, 10) for x in checks(name, seed, np.float64, 2, **options)]
    assert reports
    assert all(reports)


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
