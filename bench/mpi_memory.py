"""Peak memory of one process in a tensor-parallel training run with 2 GB of state.

python bench/mpi_memory.py
mpiexec -n 4 python bench/mpi_memory.py --bus mpi
"""

from __future__ import annotations

import argparse
import resource

import numpy as np

import simparallel as sp
from simparallel import nn

RANKS, WIDTH, PAIRS = 8, 4096, 8


def network() -> nn.Cell:
    """Pairs of dense layers, split by columns and then by rows."""
    layers: list[nn.Cell] = []
    for _ in range(PAIRS):
        first, second = (nn.Dense(WIDTH, WIDTH, has_bias=False) for _ in range(2))
        first.matmul.shard(((1, 1), (RANKS, 1)))
        second.matmul.shard(((1, RANKS), (1, RANKS)))
        layers += [first, second]
    return nn.SequentialCell(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bus", choices=("simulated", "mpi"), default="simulated")
    sp.set_seed(0)
    net, x = network(), np.random.default_rng(0).standard_normal((8, WIDTH), np.float32)
    optimizer = nn.Momentum(net.trainable_params(), 1e-3, 0.9)
    run = sp.simulate(
        net, x, devices=RANKS, optimizer=optimizer, steps=2, bus=parser.parse_args().bus
    )
    state = sum(np.prod(array.shape) * array.dtype.itemsize for array in run.params.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    total = run.output.full().sum()
    print(f"state {state / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, output sum {total:.5g}")


if __name__ == "__main__":
    main()
