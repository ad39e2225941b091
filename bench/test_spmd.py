"""A per-rank function of 10 small collectives: pytest bench/test_spmd.py -s"""

import statistics
import time

import numpy as np

import simparallel as sp


def ten_collectives(comm):
    x = np.full((4, 4), float(comm.rank))
    x = comm.all_reduce(x)
    x = comm.all_reduce(x, "dp", op="mean")
    x = comm.all_reduce(x, ("dp", "tp"), op="max")
    x = comm.all_reduce(x, "tp", op="min")
    x = comm.reduce_scatter(x, "tp")
    x = comm.all_gather(x, "tp")
    x = comm.all_to_all(x, "tp", 0, 1)
    x = comm.all_to_all(x, "tp", 1, 0)
    x = comm.broadcast(x)
    return comm.all_reduce(x, "tp")


def milliseconds(ranks):
    """The median of at least 15 runs, each on a new Mesh."""
    times = []
    for _ in range(max(15, 2048 // ranks)):
        start = time.perf_counter()
        results = sp.spmd(ten_collectives, sp.Mesh(dp=ranks // 4, tp=4))
        times.append(time.perf_counter() - start)
    assert all((x == 16 * sum(range(ranks))).all() for x in results)
    return 1e3 * statistics.median(times)


def test_ten_collectives_on_8_to_1024_ranks():
    times = {ranks: milliseconds(ranks) for ranks in (8, 32, 128, 512, 1024)}
    for ranks, taken in times.items():
        print(f"\n{ranks:5} ranks {taken:8.2f} ms {1e3 * taken / ranks:6.0f} µs a rank", end="")
    ratio = (times[1024] / 1024) / (times[8] / 8)
    print(f"\n8 ranks: {times[8]:.2f} ms (the aim is under 5)")
    print(f"a rank of 1,024 costs {ratio:.2f} times a rank of 8 (linear is 1)")
