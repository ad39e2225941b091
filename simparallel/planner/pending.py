"""Adds gradients before it reduces or moves them, so that several terms share one collective.

A term of an Accumulate stays as its operator left it. Its pending sum also passes through the
operators that only relabel or widen it on the way there.
"""

from __future__ import annotations

from collections import Counter

from simparallel.graph import Graph, Node, Value
from simparallel.layout import Layout
from simparallel.planner.placement import Placement
from simparallel.planner.propagate import inherit
from simparallel.planner.settings import Settings

_RELABELLING = ("Identity", "Reshape", "Transpose")


def deferrable(graph: Graph, settings: Settings) -> dict[Value, Value]:
    """The values that need not be reduced where they are made, each with the sum it is part of.

    With `gradient_fp32_sync`, a parameter's gradient is also reduced only once it is widened.
    """
    if settings.devices == 1 or not graph.has("Accumulate", "Cast"):
        return {}
    nodes = [node for node in graph.nodes if node.phase != "forward"]
    parameters = {leaf.value for leaf in graph.state.values()}
    uses = Counter([value for node in graph.nodes for value in node.inputs])
    uses.update([result.value for result in graph.results])
    found: dict[Value, Value] = {}
    for node in reversed(nodes):
        output = node.outputs[0]
        widening = settings.gradient_fp32_sync and _widens(node)
        if node.kind == "Accumulate" or (widening and output.like in parameters):
            end = found.get(output, output)
        elif output in found and (widening or node.kind in _RELABELLING):
            end = found[output]
        else:
            continue
        for value in node.inputs:
            maker = value.node
            if uses[value] > 1 or not maker or maker.phase == "forward":
                continue
            nested = maker.kind == "Accumulate" and end.like not in parameters
            if not (nested or maker in graph.differentiated):
                found[value] = end
    return found


def _widens(node: Node) -> bool:
    return node.kind == "Cast" and node.outputs[0].dtype.itemsize > node.inputs[0].dtype.itemsize


def passes_sums(node: Node) -> bool:
    """Whether a node that takes a deferred value can leave its sum pending."""
    return node.kind in _RELABELLING or node.kind in ("Accumulate", "Cast")


def expands(node: Node, placement: Placement) -> bool:
    """Whether a node runs as simpler operators."""
    op, coupled = node.op, node.rule.coupled
    if coupled and not placement.axes.keys().isdisjoint(coupled):
        return True
    return not (op.kernel or op.view)


def in_place(node: Node, layout: Layout) -> Placement:
    """A linear node that works on its inputs as they lie, and leaves their sum pending."""
    assert isinstance(layout.ranks, range)
    known = dict.fromkeys(node.inputs, layout.dims)
    (plain,) = inherit([node], known, layout.ranks, layout.split)
    plain = plain.keeping_blocks(0, layout)
    return plain.on_terms(layout.partial) if layout.partial else plain
