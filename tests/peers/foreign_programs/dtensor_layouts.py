"""Compares our shards with DTensor's on generated layouts: python -m THIS_MODULE COUNT."""

import collections
import itertools
import math
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import simparallel as sp
from docs.examples.torch_threads import on_ranks
from simparallel.adapters import dtensor

MESHES = [(2, 2), (2, 4), (3,), (2, 2, 2), (3, 2), (8,), (4, 2), (1, 5), (2, 3), (2, 1, 3)]
seen = collections.Counter()


def placement(rng, ndim, reduce_op):
    kind, dim = rng.random(), int(rng.integers(ndim))
    if kind < 0.55:
        return Shard(dim)
    if kind < 0.7:
        return _StridedShard(dim, split_factor=int(rng.integers(2, 4)))
    return Partial(reduce_op) if kind < 0.8 else Replicate()


def cases(rng, axes, count):
    """Different (shape, placements) pairs."""
    found = {}
    while len(found) < count:
        shape = tuple(rng.integers(1, 14, rng.integers(1, 4)).tolist())
        reduce_op = str(rng.choice(["sum", "avg", "max", "min"]))
        found[shape, tuple(placement(rng, len(shape), reduce_op) for _ in range(axes))] = None
    return list(found)


def local_shards(table, listed, scatter):
    """This rank's shard of each case, as DTensor cuts it."""
    mesh, shards = DeviceMesh("cpu", table), []
    for shape, placements in listed:
        whole = torch.arange(1.0, math.prod(shape) + 1).reshape(shape)
        cutting = [Replicate() if p.is_partial() else p for p in placements]
        # DTensor cannot scatter uneven strided shards, so each rank cuts those out for itself.
        source = 0 if scatter and _StridedShard not in map(type, placements) else None
        tensor = distribute_tensor(whole, mesh, cutting, src_data_rank=source)
        shards.append(tensor.to_local().numpy())
        if scatter and cutting != list(placements):
            # DTensor must reduce our terms to the shards that it has cut.
            terms = sp.shard(whole.double(), dtensor.to_layout(mesh, placements, len(shape)))
            term = torch.tensor(terms.shard(dist.get_rank()))
            for axis, pending in enumerate(placements):
                if pending.is_partial():
                    line = DTensor.from_local(term, _line(mesh, axis), [pending])
                    term = line.full_tensor()
            np.testing.assert_allclose(term, shards[-1], rtol=1e-12)
    return shards


def _line(mesh, axis):
    return DeviceMesh.from_group(mesh.get_group(axis), "cpu")


def compare(number, count):
    rng, sizes = np.random.default_rng(number), MESHES[number % len(MESHES)]
    permuted = number % 3 == 1
    ranks = rng.permutation(math.prod(sizes)) if permuted else np.arange(math.prod(sizes))
    listed = cases(rng, len(sizes), count)
    table = ranks.reshape(sizes).tolist()
    # On a permuted mesh each rank cuts out its own shard. DTensor's scatter sorts a group's ranks.
    results = on_ranks(len(ranks), lambda: local_shards(table, listed, not permuted))
    mesh = sp.Mesh({f"dim{i}": size for i, size in enumerate(sizes)}, ranks=table)
    for index, (shape, placements) in enumerate(listed):
        cutting = [Replicate() if p.is_partial() else p for p in placements]
        layout = dtensor.to_layout(mesh, cutting, len(shape))
        ours = sp.shard(np.arange(1, math.prod(shape) + 1).reshape(shape), layout).shards
        for rank, theirs in enumerate(results):
            assert np.array_equal(ours[rank], theirs[index]), (table, shape, placements, rank)
        pending = dtensor.to_layout(mesh, placements, len(shape))
        assert dtensor.to_layout(mesh, dtensor.from_layout(pending, shape), len(shape)) == pending
        seen.update(
            layouts=1,
            uneven=len({x.shape for x in ours}) > 1,
            empty=any(x.size == 0 for x in ours),
            strided=bool(layout.parts),
            pending=bool(pending.partial),
            permuted=permuted,
        )


def joined_as_full_tensor_joins(table):
    """A layout holds what full_tensor() gives, and is refused only where the ranks disagree."""
    mesh, rank = DeviceMesh("cpu", table), dist.get_rank()
    whole = torch.arange(1.0, 17).reshape(4, 4).double()
    refused = 0
    for placements in itertools.product(
        [Shard(0), Shard(1), Partial(), Replicate()], repeat=mesh.ndim
    ):
        try:
            layout = dtensor.to_layout(mesh, placements, 2)
        except sp.Unsupported:
            own = DTensor.from_local(torch.full((1, 1), 2.0**rank), mesh, placements).full_tensor()
            everyones = [None] * mesh.size()
            dist.all_gather_object(everyones, own.tolist())
            assert any(other != own.tolist() for other in everyones), placements
            refused += 1
            continue
        shards = sp.shard(whole, layout)
        tensor = DTensor.from_local(torch.tensor(shards.shard(rank)), mesh, placements)
        assert torch.equal(tensor.full_tensor(), whole), placements
        dtensor.check(tensor, whole)
    return refused


def cut_by_coordinate():
    """Without a scatter DTensor cuts in the mesh's order, and still joins in the group's."""
    whole = torch.arange(1.0, 5)
    tensor = distribute_tensor(
        whole, DeviceMesh("cpu", [3, 1, 0, 2]), [Shard(0)], src_data_rank=None
    )
    dtensor.check(tensor, tensor.full_tensor())
    if not torch.equal(tensor.full_tensor(), whole):
        with pytest.raises(sp.Mismatch, match="permuted"):
            dtensor.check(tensor, whole)


def the_one_call():
    mesh, whole = DeviceMesh("cpu", [[0, 1], [2, 3]]), torch.arange(16.0).reshape(8, 2) + 1
    # Axes that are not in the mesh's order need a strided placement.
    layout = dtensor.to_mesh(mesh).layout(("dim1", "dim0"), None)
    tensor = distribute_tensor(whole, mesh, dtensor.from_layout(layout, whole.shape))
    assert tensor.to_local()[0, 0] == [1, 9, 5, 13][dist.get_rank()]
    dtensor.check(tensor, whole)
    with pytest.raises(sp.Unsupported, match="cannot cut dimension 0"):
        dtensor.from_layout(layout.mesh.layout(("dim0", "dim1"), split="balanced"), (10,))
    x, w = (torch.linspace(-1, 2, 24).reshape(shape).bfloat16() for shape in ((3, 8), (8, 3)))
    left = distribute_tensor(x, mesh, [Shard(0), Shard(1)])
    product = left @ distribute_tensor(w, mesh, [Replicate(), Shard(0)])
    assert product.placements[1].is_partial()
    dtensor.check(product, np.matmul, inputs=(x, w))
    copies = DTensor.from_local(whole + (dist.get_rank() == 3), mesh, [Replicate()] * 2)
    with pytest.raises(sp.Mismatch, match="differs on rank 3: replicas differ"):
        dtensor.check(copies, whole)
    guessed = DTensor.from_local(
        whole[:3].chunk(2)[dist.get_rank() // 2], mesh, left.placements[:1] + (Replicate(),)
    )
    with pytest.raises(sp.Mismatch, match=r"describes the DTensor as \(4, 2\)"):
        dtensor.check(guessed, whole[:3])


if __name__ == "__main__":
    total = int(sys.argv[1])
    for number in range(20):
        compare(number, total // 20 + (number < total % 20))
    on_ranks(4, the_one_call)
    on_ranks(4, cut_by_coordinate)
    for table, refused in ([3, 1, 0, 2], 0), ([[1, 0], [2, 3]], 0), ([[3, 0], [1, 2]], 6):
        assert on_ranks(4, partial(joined_as_full_tensor_joins, table)) == [refused] * 4
    print(f"torch {torch.__version__}, equal on every rank:", dict(seen))
