"""Random programs of collectives give the values of real Gloo, and their mutants are reported."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import simparallel as sp
from simparallel.torch import run
from tests.peers.torch import programs
from tests.peers.torch.programs import GROUPS, RANKS, REDUCING, ROOTED

EXAMPLES = int(os.environ.get("SIMPARALLEL_EXAMPLES", 25))
quick = settings(max_examples=EXAMPLES, derandomize=True, deadline=None)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    groups = programs.new_groups()
    while program := pipe.recv():
        pipe.send(programs.perform(program, rank, groups))


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    context, store = multiprocessing.get_context("fork"), tmp_path_factory.mktemp("gloo") / "store"
    pipes = [context.Pipe() for _ in range(RANKS)]
    ranks = [context.Process(target=serve, args=(r, store, pipes[r][1])) for r in range(RANKS)]
    for rank in ranks:
        rank.start()

    def perform(program):
        for pipe, _ in pipes:
            pipe.send(program)
        assert all(pipe.poll(60) for pipe, _ in pipes)
        return [pipe.recv() for pipe, _ in pipes]

    yield perform
    for rank in ranks:
        rank.kill()
        rank.join()


def simulate(each):
    return run(lambda rank: programs.perform(each[rank], rank, programs.new_groups()), ranks=RANKS)


@quick
@given(programs.programs)
def test_values_are_those_of_gloo(gloo, program):
    assert simulate([program] * RANKS) == gloo(program)


@quick
@given(programs.programs, st.data())
def test_a_mutant_is_reported(program, data):
    index = data.draw(st.integers(0, len(program) - 1))
    call = program[index]
    members, kind = GROUPS[call["group"]], call["kind"]
    victim = members[call["root"]]
    changes = [None, {"kind": "all_gather" if kind == "broadcast" else "broadcast"}]
    if kind != "objects":
        changes += [{"rows": call["rows"] + 1}, {"dtype": "float16"}]
    if kind in REDUCING:
        changes.append({"op": "MIN" if call["op"] == "MAX" else "MAX"})
    if kind in ROOTED:
        changes.append({"root": 1 - call["root"]})
    changes += [{"group": n} for n, x in enumerate(GROUPS) if victim in x and x != members]
    change = data.draw(st.sampled_from(changes))
    mutant = [*program[:index], *([call | change] if change else []), *program[index + 1 :]]
    with pytest.raises(sp.CollectiveError):
        simulate([mutant if rank == victim else program for rank in range(RANKS)])
