"""Random programs, against a model that tries one step at a time until none is possible."""

import collections

import numpy as np

import simparallel as sp

RANKS = 4


def programs(rng):
    """Each rank's calls: a program that works, with up to two calls dropped or moved."""
    calls = [[] for _ in range(RANKS)]
    for _ in range(rng.integers(1, 8)):
        members = tuple(rng.permutation(RANKS)[: rng.integers(2, RANKS + 1)].tolist())
        if rng.random() < 0.4:
            for rank in members:
                calls[rank].append(("barrier", members))
        else:
            calls[members[0]].append((str(rng.choice(["send", "post"])), members[1]))
            calls[members[1]].append(("recv", members[0]))
    for _ in range(rng.integers(3)):
        if own := calls[rng.integers(RANKS)]:
            call = own.pop(rng.integers(len(own)))
            if rng.random() < 0.8:
                own.insert(rng.integers(len(own) + 1), call)
    return calls


def finishes(calls):
    left, mail = [list(own) for own in calls], collections.Counter()

    def step(rank):
        kind, other = left[rank][0]
        if kind == "post":
            mail[rank, other] += 1
            return [rank]
        if kind == "recv" and mail[other, rank]:
            mail[other, rank] -= 1
            return [rank]
        if kind == "recv" and left[other][:1] == [("send", rank)]:
            return [rank, other]
        met = kind == "barrier" and all(left[r][:1] == [(kind, other)] for r in other)
        return other if met else []

    while moved := next(filter(None, (step(r) for r in range(RANKS) if left[r])), None):
        for rank in moved:
            left[rank].pop(0)
    return not any(left) and not mail.total()


def perform(comm, calls):
    for kind, other in calls[comm.rank]:
        if kind == "barrier":
            comm.barrier(other)
        elif kind == "recv":
            assert comm.recv(other) == other
        else:
            comm.send(comm.rank, other, wait=kind == "send")


def test_a_program_raises_exactly_when_it_could_not_finish():
    rng, verdicts = np.random.default_rng(0), collections.Counter()
    for _ in range(600):
        calls, finished = programs(rng), True
        try:
            sp.spmd(perform, sp.Mesh(x=RANKS), calls)
        except sp.CollectiveError:
            finished = False
        assert finished == finishes(calls), calls
        verdicts[finished] += 1
    assert min(verdicts[True], verdicts[False]) > 100
