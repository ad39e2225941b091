"""The checker's quick answers for stacked shards, against each rank's own box."""

import numpy as np
import pytest
from hypothesis import given, settings

import simparallel as sp
from simparallel.bus.stack import Stack, numbered
from simparallel.checking import stacks
from simparallel.layout import Layout
from simparallel.planner.program import Slot
from simparallel.testing import strategies

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
pairs = strategies.layout_pairs(split="even", partial=True, max_dims=4)
FLOAT64 = np.dtype(np.float64)


def plain(layout):
    return Layout(range(len(layout.ranks)), layout.dims, layout.partial)


def stacked(shards):
    """With the rows in reverse, so that their order is not that of the blocks."""
    rows, holders = numbered(list(map(id, shards)))
    block = np.stack([shards[rank] for rank in reversed(holders)])
    return Stack(block, tuple(len(holders) - 1 - row for row in rows))


def test_a_total_has_the_bits_of_the_terms_added_in_their_order():
    in_place = set()

    @quick
    @given(pairs)
    def adds_up(pair):
        shape, layout = pair[0], plain(pair[1])
        if layout.partial:
            terms = sp.shard(np.random.default_rng(0).normal(size=shape), layout)
            slot = Slot(shape, FLOAT64, layout)
            found = stacks.total(slot, stacked(terms.shards), np.add)
            whole = stacks.summed(slot, stacked(terms.shards), np.asarray)
            assert whole.tobytes() == terms.full().tobytes()
            sizes = sp.ShardedArray(shape, FLOAT64, layout, [abs(x) for x in terms.shards]).full()
            assert (stacks.summed(slot, stacked(terms.shards), np.abs) == sizes).all()
            if slot.size * len(layout.ranks) <= stacks.MOST_ELEMENTS:
                assert found.tobytes() == terms.full().tobytes()
                in_place.add(slot.tiling.in_place)

    adds_up()
    assert in_place == {True, False}


def test_a_stack_holds_an_array_and_not_one_with_any_other_bit():
    in_place = set()

    @quick
    @given(pairs)
    def compares(pair):
        shape, layout = pair[0], plain(pair[2])
        rng, slot = np.random.default_rng(0), Slot(shape, FLOAT64, layout)
        if slot.size <= stacks.MOST_ELEMENTS:
            whole = np.array(rng.normal(size=shape))
            stack = stacked(sp.shard(whole, layout).shards)
            assert stacks.holds(slot, stack, whole)
            for place in 0, rng.integers(slot.size), -1:
                other = whole.copy()
                other.flat[place] = np.nextafter(whole.flat[place], np.inf)
                assert not stacks.holds(slot, stack, other)
            in_place.add(slot.tiling.in_place)

    compares()
    assert in_place == {True, False}


@pytest.mark.parametrize(("held", "due", "same"), [(0.0, -0.0, False), (np.nan, np.nan, True)])
def test_bits_count_and_not_values(held, due, same):
    layout = plain(sp.Mesh(a=2).layout(None, "a"))
    stack = Stack(np.full((2, 3, 2), held), (0, 1))
    assert stacks.holds(Slot((3, 4), FLOAT64, layout), stack, np.full((3, 4), due)) is same


def test_an_input_need_not_be_aligned():
    x = np.zeros(8 * 64 + 1, np.uint8)[1:].view(np.float64).reshape(8, 8)
    x[...] = np.random.default_rng(0).normal(size=x.shape)
    assert not x.flags.aligned
    assert sp.check(sp.ops.Tanh().shard(((2, 4),)), x, devices=8, dataset_strategy="as_used")
