"""Compares our shards with JAX's on generated layouts: python -m THIS_MODULE COUNT."""

import collections
import math
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import simparallel as sp
from simparallel.adapters import jax as sp_jax

jax.config.update("jax_num_cpu_devices", 16)
DEVICES = jax.devices("cpu")


def case(rng):
    """A shape and a sharding, made without simparallel."""
    while math.prod(sizes := rng.integers(1, 5, rng.integers(1, 5)).tolist()) > len(DEVICES):
        pass
    order = rng.permutation(len(DEVICES)) if rng.random() < 0.5 else range(len(DEVICES))
    grid = np.array([DEVICES[i] for i in order[: math.prod(sizes)]]).reshape(sizes)
    mesh = jax.sharding.Mesh(grid, tuple("abcd"[: len(sizes)]))
    dims = [[] for _ in range(rng.integers(1, 4))]
    for name in rng.permutation(mesh.axis_names).tolist():
        if rng.random() < 0.75:
            dims[rng.integers(len(dims))].append(name)
    shape = tuple(int(rng.integers(1, 4)) * math.prod(mesh.shape[x] for x in d) for d in dims)
    entries = [tuple(d) or None for d in dims]
    return shape, NamedSharding(mesh, PartitionSpec(*entries[: None if dims[-1] else -1]))


def held(array):
    return {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}


def compare(count):
    rng, done, seen = np.random.default_rng(0), set(), collections.Counter()
    while len(done) < count:
        if (found := case(rng)) in done:
            continue
        done.add(found)
        shape, sharding = found
        whole = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
        layout = sp_jax.to_layout(sharding, len(shape))
        ours = sp.shard(whole, layout)
        for target in (sharding, sp_jax.from_layout(layout)):
            theirs = held(jax.device_put(whole, target))
            assert sorted(theirs) == sorted(layout.ranks)
            assert all(np.array_equal(ours.shard(r), x) for r, x in theirs.items()), found
        seen.update(
            layouts=1,
            permuted=list(layout.ranks) != sorted(layout.ranks),
            several_axes=any(len(axes) > 1 for axes in layout.dims),
            replicated=layout.copies > 1,
        )
    return dict(seen)


def the_one_call():
    mesh, rng = sp.Mesh(a=2, b=4), np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((4, 8), (8, 2)))
    sp_jax.check(jax.numpy.asarray(x), x)
    placed = jax.device_put(x, sp_jax.from_layout(mesh.layout("a", "b")))
    sp_jax.check(placed @ w, np.matmul, inputs=(x, w))
    with pytest.raises(sp.Mismatch, match="2 times"):
        sp_jax.check(placed + placed, x)
    layout = mesh.layout("a", None, partial="b")
    pending = sp_jax.from_layout(layout)
    assert pending.mesh.axis_types == (AxisType.Explicit,) * 2
    left = jax.device_put(x, NamedSharding(pending.mesh, PartitionSpec("a", "b")))
    right = jax.device_put(w, NamedSharding(pending.mesh, PartitionSpec("b")))
    with jax.set_mesh(pending.mesh):
        terms = jax.jit(lambda a, b: jax.numpy.dot(a, b, out_sharding=pending))(left, right)
    assert sp_jax.to_layout(terms.sharding, 2) == layout
    sp_jax.check(terms, x @ w)
    with pytest.raises(sp.Unsupported, match="cannot describe"):
        sp_jax.from_layout(mesh.layout(sp.Strided("a", 2)))


if __name__ == "__main__":
    summary = compare(int(sys.argv[1]))
    the_one_call()
    print(f"jax {jax.__version__}, equal on every rank:", summary)
