"""The cost model: seconds and bytes on accelerators. It has not been calibrated on any."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simparallel.graph import Node, Value
from simparallel.host.types import Shape
from simparallel.layout import Axes, Layout, Move, Policy, redistribute, ways
from simparallel.layout.redistribute import EXCHANGES, REDUCTIONS
from simparallel.planner.cluster import Cluster
from simparallel.planner.placement import Placement
from simparallel.planner.program import Slot


def work(node: Node) -> int:
    """The multiply-adds or element visits of the whole operator."""
    elements = [math.prod(value.shape) for value in (*node.outputs, *node.inputs)]
    return max(elements[0] * node.rule.terms if node.op.linear else 0, *elements)


def local_shape(shape: Shape, layout: Layout) -> Shape:
    """The largest extent of any rank's shard in each dimension."""
    sizes = [-(-size // ways(axes)) for size, axes in zip(shape, layout.dims)]
    for dim, explicit in enumerate(layout.ranges or ()):
        if explicit:
            sizes[dim] = max(stop - start for start, stop in explicit)
    return tuple(sizes)


def shard_bytes(value: Value | Slot, layout: Layout) -> int:
    return math.prod(local_shape(value.shape, layout)) * value.dtype.itemsize


def compute_seconds(node: Node, placement: Placement, cluster: Cluster) -> float:
    """The busiest rank's arithmetic or its memory traffic, whichever takes longer."""
    if node.op.view:
        return 0.0
    share, sizes = float(work(node)), node.rule.sizes
    for factor, axes in placement.axes.items():
        size = sizes.get(factor, 1)
        share *= -(-size // ways(axes)) / size
    operands = node.inputs + node.outputs
    touched = sum(map(shard_bytes, operands, placement.inputs + placement.outputs))
    return max(2 * share / cluster.flops, touched / cluster.memory_bandwidth)


def move_seconds(move: Move, shape: Shape, itemsize: int, cluster: Cluster) -> float:
    """Latency for each round of messages, and one rank's bytes over the slowest link in use."""
    if move.kind == "slice" or not (received := move.busiest(shape) * itemsize):
        return 0.0
    source, target = move.source, move.target
    if move.kind not in EXCHANGES:
        rounds = (ways(move.axes) - 1).bit_length() * (2 if move.kind == "all_reduce" else 1)
        far = _crosses_nodes(source.ranks, move.axes, cluster.ranks_per_node)
    elif source.ranks == target.ranks:
        halos = target.ranges or (None,) * len(shape)
        changed = [a for a, b, halo in zip(source.dims, target.dims, halos) if a != b or halo]
        rounds, far = 1, _crosses_nodes(source.ranks, sum(changed, ()), cluster.ranks_per_node)
    else:
        ends = [end(layout.ranks) for layout in (source, target) for end in (min, max)]
        rounds, far = 1, len({rank // cluster.ranks_per_node for rank in ends}) > 1
    if far:
        return rounds * cluster.inter_node_latency + received / cluster.inter_node_bandwidth
    return rounds * cluster.intra_node_latency + received / cluster.intra_node_bandwidth


@lru_cache(maxsize=4096)
def _crosses_nodes(ranks: range | tuple[int, ...], axes: Axes, per_node: int) -> bool:
    """Whether any ranks that differ only along `axes` are on different nodes."""
    if per_node > max(ranks):
        return False
    nodes, positions = np.array(ranks) // per_node, np.arange(len(ranks))
    leaders = positions - sum(positions // stride % size * stride for size, stride in axes)
    return bool((nodes != nodes[leaders]).any())


class Price(NamedTuple):
    """What a change of layout costs.

    `redistributed` is the bytes that all ranks receive, reductions aside. `passing` is one rank's
    bytes in the layouts on the way.
    """

    seconds: float = 0.0
    redistributed: int = 0
    passing: int = 0


@lru_cache(maxsize=1 << 14)
def price(
    shape: Shape, itemsize: int, source: Layout, target: Layout, policy: Policy, cluster: Cluster
) -> Price:
    moves = redistribute(shape, source, target, policy)
    return Price(
        sum([move_seconds(move, shape, itemsize, cluster) for move in moves]),
        sum([move.elements(shape) for move in moves if move.kind not in REDUCTIONS]) * itemsize,
        sum([math.prod(local_shape(shape, move.target)) for move in moves[:-1]]) * itemsize,
    )
