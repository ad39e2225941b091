"""Runs programs on the MPI bus and on the simulated one, and compares them rank by rank.

mpiexec -n 4 python -m tests.peers.mpi_programs.agreement [FIRST] STOP
"""

import sys
from collections import Counter
from functools import partial

import numpy as np

import simparallel as sp
from simparallel import nn, ops
from simparallel.bus import SimulatedBus, processes
from simparallel.bus.bus import interceptor
from simparallel.dtypes import is_float, limits
from simparallel.models import GPT, ResNet50
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases.case import attempt
from tests.networks import normal

compared = Counter()


def on_both_buses(bus, collective, shards, cause):
    """Movement must give the same bits, and a sum of n terms may round n - 1 times a side."""
    result, size = bus.carry(collective, shards)
    whole, simulated = bus.everywhere(shards), SimulatedBus(bus.devices)
    expected, expected_size = simulated.carry(collective, whole)
    assert size == expected_size, cause
    dtype = next(x.dtype for x in whole if x is not None)
    rounds = "reduce" in collective.kind and collective.reduction in ("sum", "prod")
    if rounds := rounds and is_float(dtype):
        terms, _ = simulated.carry(collective, [x if x is None else abs(x)[...] for x in whole])
    for rank, (ours, theirs) in enumerate(zip(result, expected)):
        if rank not in bus.hosted or theirs is None:
            assert ours is None, cause
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), cause
        assert ours.flags.c_contiguous, cause
        if ours.tobytes() != theirs.tobytes():
            assert rounds, cause
            allowed = 2 * len(collective.groups[0]) * limits(dtype)[0] * terms[rank].astype(float)
            with np.errstate(invalid="ignore"):
                assert not (abs(ours.astype(float) - theirs.astype(float)) > allowed).any(), cause
    compared[collective.kind] += 1
    return result, size


def agree(simulate):
    token = interceptor.set(on_both_buses)
    ours = simulate(bus="mpi")
    interceptor.reset(token)
    theirs = simulate()
    assert ours.trace == theirs.trace
    if not any("reduce" in event.kind for event in ours.trace):
        for name, array in theirs.params.items():
            assert ours.params[name].full().tobytes() == array.full().tobytes()


def model(net, *inputs, **options):
    options |= {"optimizer": nn.Momentum(net.trainable_params(), 0.01, 0.9), "steps": 2}
    agree(lambda **bus: sp.simulate(net, *inputs, **options, **bus))


def main(indices):
    sp.set_seed(0)
    for index in indices:
        rules, devices = [("any", 4), ("mindspore", 8), ("any", 12), ("any", 64)][index % 4]
        dtype = "float16" if index % 5 == 4 else "float32"
        options = {"rules": rules, "devices": devices}
        case = Campaign(1, None, ("network",), dtype, options).case(index)
        agree(case.simulate)
        if index % 9 == 0:  # a check gathers every tensor, and takes far longer
            assert attempt(case, bus="mpi").verdict == attempt(case).verdict
    # Generated cases reach these two collectives only now and then.
    by_columns, whole = ops.Neg().shard(((1, 4),)), ops.Neg().shard(((1, 1),))
    agree(partial(sp.simulate, by_columns, normal(8, 8), devices=4, enable_alltoall=True))
    agree(partial(sp.simulate, whole, normal(1, 8), devices=4, rules="any"))
    net = ResNet50(10, ways=(2, 4), width=8, blocks=(2, 1))
    model(net, normal(8, 3, 32, 32, dtype=np.float32), devices=8)
    gpt = GPT(32, 8, layers=2, width=16, dropout=0.1, data=2, tensor=2, pipeline=2)
    tokens = np.random.default_rng(0).integers(32, size=(2, 8, 8), dtype=np.int32)
    model(
        gpt, *tokens, **gpt.options, enable_parallel_optimizer=True, parallel_optimizer_threshold=0
    )
    if processes.world().index == 0:
        print("agreed on", dict(compared))


if __name__ == "__main__":
    main(range(*map(int, sys.argv[1:])))
