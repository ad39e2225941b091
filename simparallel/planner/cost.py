"""Modelled seconds on accelerators. The figures are round numbers, not measurements."""

from __future__ import annotations

import math

from simparallel.graph import Node, Value
from simparallel.layout import Layout, redistribute
from simparallel.planner.placement import Placement
from simparallel.planner.settings import Settings

FLOPS, MEMORY_BANDWIDTH, LINK_BANDWIDTH, LATENCY = 1e13, 1e12, 5e10, 1e-6


def work(node: Node) -> int:
    """The multiply-adds or element visits of the whole operator."""
    elements = [math.prod(value.shape) for value in (*node.outputs, *node.inputs)]
    return max(elements[0] * node.rule.terms if node.op.linear else 0, *elements)


def compute_seconds(node: Node, placement: Placement) -> float:
    touched = sum(math.prod(v.shape) * v.dtype.itemsize for v in (*node.inputs, *node.outputs))
    return max(2 * work(node) / FLOPS, touched / MEMORY_BANDWIDTH) / placement.workers


def transfer_seconds(size: int, ranks: int) -> float:
    """A collective in which `ranks` ranks receive `size` bytes in all."""
    return LATENCY + size / ranks / LINK_BANDWIDTH if size else 0.0


def move_seconds(value: Value, source: Layout, target: Layout, settings: Settings) -> float:
    moves = redistribute(value.shape, source, target, settings.policy)
    sizes = [move.elements(value.shape) * value.dtype.itemsize for move in moves]
    return sum(transfer_seconds(size, len(target.ranks)) for size in sizes)
