"""Redistributions deliver the right shards, and move no more than they must."""

import math
import random

import numpy as np
import pytest

from simparallel.bus import Collective, SimulatedBus
from simparallel.layout import Axis, Layout, redistribute, ways
from simparallel.layout.redistribute import lower_bound

MESHES = ((2, 2), (2, 4), (2, 2, 2), (2, 3), (2, 2, 3), (4, 4), (2, 2, 2, 2))


def random_layout(rng, mesh, ndim, pending=False):
    """The mesh's axes, in any order, dealt to the dimensions, to a pending sum or to nothing."""
    sizes = rng.sample(mesh, len(mesh))
    axes = [Axis(size, math.prod(sizes[n + 1 :])) for n, size in enumerate(sizes)]
    piles = [[] for _ in range(ndim + 2)]
    for axis in rng.sample(axes, len(axes)):
        piles[rng.randrange(ndim + 1 + pending)].append(axis)
    return Layout(range(math.prod(mesh)), tuple(map(tuple, piles[:ndim])), tuple(piles[-1]))


def pairs(count, pending=False):
    rng = random.Random(count)
    for _ in range(count):
        mesh, ndim = rng.choice(MESHES), rng.randint(1, 3)
        shape = (math.prod(mesh),) * ndim
        yield shape, random_layout(rng, mesh, ndim, pending), random_layout(rng, mesh, ndim)


def masks(shape, layout):
    held = np.zeros((len(layout.ranks), *shape), bool)
    for rank in layout.ranks:
        held[(rank, *layout.box(shape, rank))] = True
    return held


def carry(shape, source, target, policy):
    """Run the moves on the bus, check what arrives, and return the elements that crossed it."""
    terms = np.random.default_rng(0).integers(-99, 99, (ways(source.partial), *shape))
    term_of = {r: n for group in source.groups(source.partial) for n, r in enumerate(group)}
    shards = [terms[term_of[rank]][source.box(shape, rank)].copy() for rank in source.ranks]
    bus, moves = SimulatedBus(len(source.ranks)), redistribute(shape, source, target, policy)
    for move in moves:
        shards = bus.run(Collective.of(move, shape), shards, ("", "forward"))
    for rank, shard in enumerate(shards):
        np.testing.assert_array_equal(shard, terms.sum(0)[target.box(shape, rank)])
    crossed = sum(event.bytes for event in bus.trace) // terms.itemsize
    assert crossed == sum(move.elements(shape) for move in moves)
    return crossed


@pytest.mark.parametrize("policy", ["gather", "alltoall", "least"])
def test_every_policy_delivers_and_moves_at_least_the_lower_bound(policy):
    for shape, source, target in pairs(250, pending=True):
        assert carry(shape, source, target, policy) >= lower_bound(shape, source, target)


def test_under_any_rules_each_rank_receives_just_what_it_lacks():
    for shape, source, target in pairs(500):
        lacking = int((masks(shape, target) & ~masks(shape, source)).sum())
        assert lower_bound(shape, source, target) == lacking
        assert carry(shape, source, target, "least") == lacking


def test_under_any_rules_no_rank_holds_more_on_the_way_than_at_either_end():
    for shape, source, target in pairs(501, pending=True):
        fewest = min(math.prod(source.splits), math.prod(target.splits))
        for move in redistribute(shape, source, target, "least"):
            assert math.prod(move.target.splits) >= fewest


def fewest_elements(dims, goal, held, all_to_all):
    """By trying every order of steps that each give up a wrong axis or take a right one."""
    if dims == goal:
        return 0

    def takes(dim, axes):
        return goal[dim][: len(dims[dim]) + len(axes)] == dims[dim] + axes

    def changed(**new):
        return tuple(new.get(f"d{dim}", axes) for dim, axes in enumerate(dims))

    best = math.inf
    for dim, now in enumerate(dims):
        nearest = goal[dim][len(now) : len(now) + 1]
        if nearest and takes(dim, nearest) and nearest[0] not in sum(dims, ()):
            after = changed(**{f"d{dim}": now + nearest})
            best = min(best, fewest_elements(after, goal, held // 2, all_to_all))
        for cut in range(len(now)):
            if goal[dim][: cut + 1] == now[: cut + 1]:
                continue
            size, left = ways(now[cut:]), {f"d{dim}": now[:cut]}
            rest = fewest_elements(changed(**left), goal, held * size, all_to_all)
            best = min(best, held * (size - 1) + rest)
            for other in range(len(dims)):
                if all_to_all and other != dim and takes(other, now[cut:]):
                    after = changed(**left, **{f"d{other}": dims[other] + now[cut:]})
                    rest = fewest_elements(after, goal, held, all_to_all)
                    best = min(best, held - held // size + rest)
    return best


@pytest.mark.parametrize("policy", ["gather", "alltoall"])
def test_no_other_order_of_standard_collectives_moves_less(policy):
    rng, shape = random.Random(0), (16, 16, 16)
    for _ in range(200):
        source, target = (random_layout(rng, (2, 2, 2, 2), 3) for _ in range(2))
        held = math.prod(shape) // math.prod(source.splits) * 16
        moved = sum(move.elements(shape) for move in redistribute(shape, source, target, policy))
        assert moved == fewest_elements(source.dims, target.dims, held, policy == "alltoall")


def test_mindspore_moves_use_only_its_collectives():
    allowed = {"slice", "all_gather", "all_reduce", "reduce_scatter"}
    for shape, source, target in pairs(200, pending=True):
        assert {move.kind for move in redistribute(shape, source, target, "gather")} <= allowed


def test_a_pending_sum_is_scattered_before_it_is_exchanged():
    a, b, c = Axis(2, 4), Axis(2, 2), Axis(2, 1)
    source = Layout(range(8), ((a,), (b,), ()), (c,))
    target = Layout(range(8), ((b,), (a,), (c,)))
    kinds = [move.kind for move in redistribute((4, 4, 4), source, target)]
    assert kinds == ["reduce_scatter", "send_recv"]


def test_a_ring_all_reduce_meets_the_lower_bound():
    for size in (2, 3, 8):
        source = Layout(range(size), ((),), (Axis(size, 1),))
        target = source.with_dims(((),))
        assert lower_bound((24,), source, target) == 2 * 24 * (size - 1)
