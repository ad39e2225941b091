"""The backward graph, built from the operators' gradient rules on global shapes."""

from __future__ import annotations

from collections.abc import Sequence

from simparallel.graph import Adjoint, Graph, Node, Value
from simparallel.graph.dtypes import is_float
from simparallel.operators.shape import Cast, filled


def gradients(
    graph: Graph,
    nodes: Sequence[Node],
    seeds: Sequence[tuple[Value, Value]],
    sources: Sequence[Sequence[Value]],
) -> list[Value]:
    """Differentiate `nodes`, which are in trace order.

    `seeds` pairs each output with its upstream gradient. Each source is the versions of one
    tensor, and gets the sum of their gradients: zeros if it holds integers or has no effect.
    """
    active = {value for versions in sources for value in versions if is_float(value.dtype)}
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update([value for value in node.outputs if is_float(value.dtype)])
    graph.differentiated.update(nodes)
    graph.losses += [output for output, _ in seeds]
    before = graph.phase, graph.scope, graph.label, graph.site, graph.attributes
    graph.phase, graph.label = "backward", ""
    try:
        totals: dict[Value, Value] = {}
        for output, seed in seeds:
            _accumulate(totals, output, seed)
        for node in reversed(nodes):
            upstream = [totals.get(value) for value in node.outputs]
            if any(upstream) and not active.isdisjoint(node.inputs):
                for value, gradient in zip(node.inputs, _differentiate(graph, node, upstream)):
                    if gradient is not None and value in active:
                        _accumulate(totals, value, gradient)
        graph.scope = "grad/"
        results = []
        for versions in sources:
            parts = [totals[value] for value in versions if value in totals and value in active]
            results.append(sum(parts[1:], parts[0]) if parts else filled(versions[0], 0))
        return results
    finally:
        graph.phase, graph.scope, graph.label, graph.site, graph.attributes = before
        graph.adjoint = None


def _differentiate(
    graph: Graph, node: Node, upstream: Sequence[Value | None]
) -> Sequence[Value | None]:
    first = len(graph.nodes)
    graph.scope, graph.site, graph.attributes = f"{node.name}/grad/", node.site, node.attributes
    graph.adjoint = adjoint = Adjoint(node, upstream)
    found = node.op.gradient(*node.inputs, *node.outputs, *upstream)
    adjoint.gradients = [
        Cast(value.dtype)(gradient) if gradient is not None and is_float(value.dtype) else None
        for value, gradient in zip(
            node.inputs, found if isinstance(found, tuple | list) else [found]
        )
    ]
    adjoint.nodes = graph.nodes[first:]
    graph.adjoint = None
    for value, gradient in zip(node.inputs, adjoint.gradients):
        if gradient and gradient.node and gradient.node.adjoint is adjoint:
            gradient.like = gradient.like or value
    return adjoint.gradients


def _accumulate(totals: dict[Value, Value], value: Value, gradient: Value) -> None:
    if value in totals:
        gradient = totals[value] + gradient
        gradient.like = value
    totals[value] = gradient
