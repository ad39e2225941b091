"""Per-rank functions on 8 ranks of an MPI job. Every process makes every assertion."""

import os

import numpy as np
import pytest

import simparallel as sp
from simparallel.bus.processes import world
from tests.foreign.test_programs import sum_over_dp, train

MESH = sp.Mesh(dp=2, tp=4, ranks=[5, 0, 3, 6, 1, 7, 2, 4])


def everything(comm):
    x, place = np.arange(8.0).reshape(4, 2) + 10 * comm.rank, comm.index("tp")
    comm.send(x[:, :place], (place + 1) % 4, "tp", wait=False)
    comm.send(comm.rank, (comm.rank + 3) % 8, tag=1, wait=False)
    comm.barrier("dp")
    return [
        comm.recv((comm.rank - 3) % 8, tag=1),
        comm.recv((place - 1) % 4, "tp"),
        *[comm.all_reduce(x, ("tp", "dp"), op) for op in ("sum", "mean", "max", "min")],
        comm.all_reduce(comm.rank, [comm.rank // 2 * 2 + 1, comm.rank // 2 * 2]),
        comm.all_gather(x[:place], "tp", uneven=True),
        comm.reduce_scatter(x, "tp", sizes=(2, 0, 1, 1)),
        comm.all_to_all(x, "tp", 0, 1),
        comm.broadcast(x if place == 2 else None, "tp", 2),
        comm.all_reduce(sp.Tensor(x, sp.float16), "dp"),
    ]


def fail_on_seven(comm):
    comm.barrier()
    return comm.all_reduce(1 // (comm.rank - 7))


def main():
    found = sp.spmd(everything, MESH, bus="mpi")
    for ours, simulated in zip(found, sp.spmd(everything, MESH), strict=True):
        for a, b in zip(ours, simulated, strict=True):
            np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)
    assert len(set(sp.spmd(lambda _: os.getpid(), MESH, bus="mpi"))) == world().count

    with pytest.raises(sp.CollectiveError, match="rank 6 returned without calling it"):
        sp.spmd(lambda comm: comm.rank == 6 or comm.barrier(), MESH, bus="mpi")
    hosts_seven = world().index == world().count - 1
    with pytest.raises(ZeroDivisionError if hosts_seven else sp.CollectiveError, match="on rank 7"):
        sp.spmd(fail_on_seven, MESH, bus="mpi")
    with pytest.raises(Exception, match=r"pickle|local object"):
        sp.spmd(lambda comm: comm.rank or (lambda: 0), MESH, bus="mpi")

    assert train(sp.nn.Adam, sum_over_dp, bus="mpi").trace == train(sp.nn.Adam, sum_over_dp).trace
    with pytest.raises(sp.Mismatch, match="gradient of w1 at step 1"):
        train(sp.nn.Adam, None, bus="mpi")
    print("agreed")


if __name__ == "__main__":
    main()
