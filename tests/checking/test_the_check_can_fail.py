"""Faults planted in the bus, in the planner and in kernels must each raise Mismatch."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import nn, ops
from simparallel.bus import SimulatedBus, stacked
from simparallel.bus.stack import Stack
from simparallel.operators import REGISTRY
from simparallel.runtime.calls import KernelCall
from tests.networks import Convolution, megatron, normal


@pytest.fixture
def sabotage(monkeypatch):
    """Let `fault(before, after)` replace the result of the nth collective of one kind."""

    def plant(kind, fault, nth=0):
        carry, seen = SimulatedBus.carry, []

        def faulty(bus, collective, shards):
            result, size = carry(bus, collective, shards)
            if collective.kind == kind:
                seen.append(kind)
                if len(seen) == nth + 1:
                    result = fault(shards, list(result))
            return result, size

        monkeypatch.setattr(SimulatedBus, "carry", faulty)

    return plant


def mismatch(net, x, **options):
    with pytest.raises(sp.Mismatch) as caught:
        sp.check(net, x, devices=8, **options)
    return caught.value


@pytest.mark.parametrize(
    ("nth", "operator", "phase", "step"),
    [(0, "fc2", "forward", 1), (1, "fc2", "backward", 1), (3, "fc2", "forward", 2)],
)
def test_a_dropped_all_reduce(sabotage, nth, operator, phase, step):
    net = megatron()
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
    sabotage("all_reduce", lambda before, after: before, nth)
    error = mismatch(net, normal(8, 16), optimizer=optimizer, steps=2, input_grads=False)
    assert (error.operator, error.phase, error.step) == (operator, phase, step)


@pytest.mark.parametrize("x", [normal(8, 16), np.ones((8, 16))], ids=["random", "constant"])
def test_two_swapped_shards(sabotage, x):
    def swap(before, after):
        after[0], after[7] = after[7], after[0]
        return after

    sabotage("all_gather", swap)
    error = mismatch(megatron(), x)
    assert (error.operator, error.ranks) == ("fc1", (0, 7))


def test_a_zeroed_halo(sabotage):
    def zero(before, after):
        after[3] = after[3].copy()
        after[3][..., 0] = 0
        return after

    sabotage("neighbor_exchange", zero)
    error = mismatch(Convolution(((1, 1, 1, 8), (1, 1, 1, 1))), normal(2, 8, 4, 16))
    assert (error.operator, error.ranks, error.index[3]) == ("conv", (3,), 5)


def test_one_replica_that_is_one_bit_off(sabotage):
    def nudge(before, after):
        after[6] = np.nextafter(after[6], np.inf)
        return after

    sabotage("all_reduce", nudge)
    assert 6 in mismatch(megatron(), normal(8, 16)).ranks


def test_one_replica_of_a_large_result_is_blamed_on_its_own_operator(monkeypatch):
    def net(x):
        return ops.Neg().shard(((1, 1),))(ops.Square().shard(((1, 1),))(x))

    run = KernelCall.run

    def faulty(self, held):
        run(self, held)
        if type(self.op).__name__ == "Square":
            first, second = held[self.writes[0]]
            held[self.writes[0]] = [first, np.nextafter(second, np.inf)]

    monkeypatch.setattr(KernelCall, "run", faulty)
    with pytest.raises(sp.Mismatch) as caught:
        sp.check(net, normal(512, 512), devices=2)
    assert caught.value.operator == "Square"


def nudged(block, rows):
    block.reshape(-1)[-1] *= 1 + 1e-12
    return block, rows


STACK_FAULTS = {
    "one element": nudged,
    "rows swapped": lambda block, rows: (block, (rows[-1], *rows[1:-1], rows[0])),
    "blocks reversed": lambda block, rows: (block[::-1].copy(), rows),
    "one row for all": lambda block, rows: (block, (0,) * len(rows)),
    "one replica": lambda block, rows: (np.concatenate([block, -block]), (*rows[:-1], len(block))),
    "shape": lambda block, rows: (block.reshape(len(block), *block.shape[:0:-1]), rows),
    "dtype": lambda block, rows: (block.view(np.int64), rows),
}


@pytest.mark.parametrize("fault", STACK_FAULTS)
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "all_to_all", "slice"])
def test_a_fault_that_leaves_the_shards_stacked(monkeypatch, kind, fault):
    def net(x, w):
        y = ops.MatMul().shard(((2, 4), (4, 1)))(x, w)
        for ways in (2, 4), (8, 1), (1, 8), (1, 2):
            y = ops.Neg().shard((ways,))(y)
        return y

    carry, struck = stacked.carry, []

    def faulty(collective, stack, buffers):
        result, size = carry(collective, stack, buffers)
        if collective.kind == kind and not struck:
            struck.append(kind)
            result = Stack(*STACK_FAULTS[fault](result.block.copy(), result.rows))
        return result, size

    inputs, options = (normal(16, 4), normal(4, 24, seed=1)), {"enable_alltoall": True}
    assert sp.check(net, *inputs, devices=8, **options)
    monkeypatch.setattr(stacked, "carry", faulty)
    with pytest.raises(sp.Mismatch, match=r"A tensor (moved|reduced) for"):
        sp.check(net, *inputs, devices=8, **options)


def test_a_kernel_that_is_off_in_the_twelfth_digit(monkeypatch):
    kernel = REGISTRY["MatMul"].kernel

    def inexact(op, a, b, out):
        kernel(op, a, b, out)
        out *= 1 + 1e-11

    monkeypatch.setattr(REGISTRY["MatMul"], "kernel", inexact)
    assert mismatch(megatron(), normal(8, 16)).operator == "fc1"


def test_a_result_of_nothing_but_zeros_is_no_pass():
    with pytest.raises(sp.Inconclusive):
        sp.check(lambda x: ops.ReLU()(-(x * x)), normal(8, 8), devices=8)


@pytest.mark.parametrize(("m", "k", "n"), [(8, 1, 1), (8, 1, 4), (8, 4, 1), (8, 4, 4)])
def test_a_product_that_takes_nan_times_zero_for_zero(monkeypatch, m, k, n):
    x = normal(m, k)
    x[3] = np.nan

    def check():
        inputs, options = (x, np.zeros((k, n), x.dtype)), {"randomize": False, "input_grads": False}
        return sp.check(lambda x, w: (ops.MatMul()(x, w), w + 1), *inputs, devices=2, **options)

    assert check()
    monkeypatch.setattr(REGISTRY["MatMul"], "kernel", lambda op, a, b, out: out.fill(0))
    with pytest.raises(sp.Mismatch, match="MatMul"):
        check()
