"""The backward graph, built from the operators' gradient rules on global shapes."""

from __future__ import annotations

from collections.abc import Sequence

from simparallel.dtypes import is_float
from simparallel.graph import Adjoint, Graph, Node, Value
from simparallel.operators.accumulate import total
from simparallel.operators.shape import Cast, filled

# One term of a value's gradient, and the user of that value from which it comes.
_Term = tuple[Value, Node | None]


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
        if node.op.insistent or not active.isdisjoint(node.inputs):
            for value in node.outputs:
                if is_float(value.dtype):
                    active.add(value)
    graph.differentiated.update(nodes)
    graph.losses += [output for output, _ in seeds]
    before = graph.phase, graph.scope, graph.label, graph.site, graph.attributes
    graph.phase, graph.label = "backward", ""
    try:
        terms: dict[Value, list[_Term]] = {}
        for output, seed in seeds:
            terms.setdefault(output, []).append((seed, None))
        for node in reversed(nodes):
            if active.isdisjoint(node.inputs) and not node.op.insistent:
                continue
            upstream = []
            for value in node.outputs:
                upstream.append(_sum(graph, value, terms[value]) if value in terms else None)
            if any(upstream) or node.op.insistent:
                found = _differentiate(graph, Adjoint(node, upstream, active))
                for value, gradient in zip(node.inputs, found):
                    if gradient is not None and value in active:
                        terms.setdefault(value, []).append((gradient, node))
        results = []
        for versions in sources:
            parts = [term for x in versions if x in active for term in terms.get(x, ())]
            graph.scope = "grad/"
            results.append(_sum(graph, versions[0], parts) if parts else filled(versions[0], 0))
        return results
    finally:
        graph.phase, graph.scope, graph.label, graph.site, graph.attributes = before
        graph.adjoint = None


def _differentiate(graph: Graph, adjoint: Adjoint) -> Sequence[Value | None]:
    node, first = adjoint.forward, len(graph.nodes)
    graph.scope, graph.site, graph.attributes = f"{node.name}/grad/", node.site, node.attributes
    graph.adjoint = adjoint
    found = node.op.gradient(*node.inputs, *node.outputs, *adjoint.upstream)
    adjoint.gradients = gradients = []
    for value, gradient in zip(node.inputs, found if isinstance(found, (tuple, list)) else [found]):
        if gradient is None or not is_float(value.dtype):
            gradient = None
        else:
            gradient = gradient if gradient.dtype == value.dtype else Cast(value.dtype)(gradient)
            if gradient.node and gradient.node.adjoint is adjoint:
                gradient.like = gradient.like or value
        gradients.append(gradient)
    adjoint.nodes = graph.nodes[first:]
    graph.adjoint = None
    return gradients


def _sum(graph: Graph, value: Value, terms: Sequence[_Term]) -> Value:
    """One node adds all the terms, so that the planner can choose which to add first."""
    gradient, user = terms[-1]
    if len(terms) > 1:
        graph.scope, graph.site = (f"{user.name}/grad/", user.site) if user else ("grad/", None)
        gradient = total([term for term, _ in terms])
        gradient.like = value
    return gradient
