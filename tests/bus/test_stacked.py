"""Collectives on stacked shards, against the layouts' boxes and the bus's way for lists."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simparallel as sp
from simparallel.bus import Collective, SimulatedBus, collectives, stacked
from simparallel.bus.stack import Stack, numbered
from simparallel.host.buffers import Buffers
from simparallel.layout import Layout, redistribute
from simparallel.planner.program import Slot
from simparallel.runtime.scattering import scatter
from simparallel.testing import strategies

quick = settings(derandomize=True, deadline=None, max_examples=300, database=None)
pairs = strategies.layout_pairs(split="even", partial=True, max_dims=4)
dtypes = st.sampled_from([np.float64, np.float32, np.float16, np.int32])


def plain(layout):
    return Layout(range(len(layout.ranks)), layout.dims, layout.partial)


@quick
@given(pairs, dtypes)
def test_a_scattered_stack_holds_each_ranks_box_and_joins_to_the_whole(pair, dtype):
    shape, layout = pair[0], plain(pair[2])
    whole = np.arange(math.prod(shape)).reshape(shape[::-1]).T % 2039
    slot = Slot(shape, np.dtype(dtype), layout)
    stack = scatter(whole, slot, SimulatedBus(len(layout.ranks)))
    for rank, shard in enumerate(stack):
        np.testing.assert_array_equal(
            shard, whole[layout.box(shape, rank)].astype(dtype), strict=True
        )
        assert shard.flags.c_contiguous
        assert not shard.flags.writeable
    np.testing.assert_array_equal(slot.tiling.join(stack.block), whole)


def test_stacks_move_as_lists_do_and_ranks_share_only_what_came_from_shared_shards():
    kinds = set()

    @quick
    @given(pairs, dtypes, st.sampled_from(["gather", "alltoall"]), st.booleans())
    def moves_alike(pair, dtype, policy, replicas_differ):
        shape, source, target = pair[0], plain(pair[1]), plain(pair[2])
        rng, bus = np.random.default_rng(0), SimulatedBus(len(source.ranks))
        shards = sp.shard(np.zeros(shape), source).shards
        rows, _ = numbered(source.ranks if replicas_differ else list(map(id, shards)))
        block = (100 * rng.normal(size=(max(rows) + 1, *shards[0].shape))).astype(dtype)
        stack = Stack(block, rows)
        for move in redistribute(shape, source, target, policy):
            collective = Collective.of(move, shape)
            expected, size = bus.carry(collective, list(stack))
            if (found := stacked.carry(collective, stack, bus.buffers)) is None:
                return
            stack = found[0]
            assert found[1] == size
            for ours, theirs in zip(stack, expected, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
                assert ours.flags.c_contiguous
                assert not ours.flags.writeable
            kinds.add(move.kind)

    moves_alike()
    assert kinds == {"slice", "all_gather", "all_to_all", "all_reduce", "reduce_scatter"}


@pytest.mark.parametrize("members", range(2, 9))
@pytest.mark.parametrize("size", [5, 2 * collectives.CHUNK + 77])
def test_a_sum_over_ranks_rounds_after_each_term_in_the_groups_order(members, size):
    rng = np.random.default_rng(0)
    block = (rng.normal(size=(2 * members, size)) * 10.0 ** rng.integers(5, size=size)).astype("f4")
    groups = rng.permutation(2 * members).reshape(2, members).tolist()
    summing = Collective("all_reduce", tuple(map(tuple, groups)))
    totals, _ = stacked.carry(summing, Stack(block, tuple(range(2 * members))), Buffers())
    for group in groups:
        for rank in group:
            np.testing.assert_array_equal(totals[rank], block[group].cumsum(0)[-1], strict=True)
