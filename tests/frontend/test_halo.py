"""NeighborExchangeV2, run once per rank."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import Tensor, ops

IMAGE = np.random.default_rng(0).standard_normal((1, 2, 9, 12))
CLOCKWISE = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]


def box(rank, top=0, bottom=0, left=0, right=0):
    row, column = divmod(rank, 3)
    rows = slice(max(3 * row - top, 0), 3 * row + 3 + bottom)
    return ..., rows, slice(max(4 * column - left, 0), 4 * column + 4 + right)


def exchange(rank, lens):
    places = [(rank // 3 + i, rank % 3 + j) for i, j in CLOCKWISE]
    peers = [3 * i + j if 0 <= i < 3 and 0 <= j < 3 else -1 for i, j in places]
    top, bottom, left, right = lens
    return ops.NeighborExchangeV2(peers, [bottom, top, right, left], peers, lens, "NCHW")


@pytest.mark.parametrize("lens", [[1, 2, 3, 1], [0, 1, 2, 0]])
def test_each_rank_gets_its_halo_and_its_readers_gradients(lens):
    def run(comm):
        swap, x = exchange(comm.rank, lens), Tensor(IMAGE[box(comm.rank)])
        return swap(x).asnumpy(), ops.GradOperation()(swap)(x).asnumpy()

    readers = np.zeros_like(IMAGE)
    for rank in range(9):
        readers[box(rank, *lens)] += 1
    for rank, (output, gradient) in enumerate(sp.spmd(run, sp.Mesh(h=3, w=3))):
        np.testing.assert_array_equal(output, IMAGE[box(rank, *lens)])
        np.testing.assert_array_equal(gradient, readers[box(rank)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"send_lens": (1, 1, 1, 1)}, TypeError, "send_lens must be a list"),
        ({"recv_lens": [1, -1, 1, 1]}, ValueError, "recv_lens must be 4 ints of at least 0"),
        ({"send_lens": [4, 1, 1, 1]}, ValueError, "exceed the height or width"),
        ({"send_rank_ids": [1] * 8}, ValueError, "a rank twice"),
        ({"recv_rank_ids": [1, -1, 2] + [-1] * 5}, ValueError, "corners"),
        ({"data_format": "NHWC"}, ValueError, "needs NCHW"),
    ],
)
def test_an_impossible_exchange_is_named(change, error, message):
    swap = exchange(4, [1, 1, 1, 1])
    vars(swap).update(change)
    with pytest.raises(error, match=message):
        sp.plan(swap, IMAGE[box(4)])
