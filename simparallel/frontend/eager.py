"""Values of a trace that is still in progress, for collectives that cannot wait for its end."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from simparallel import reference
from simparallel.errors import Unsupported
from simparallel.frontend.tracer import Tracer
from simparallel.graph import Graph, Leaf, Spec, Value
from simparallel.host.buffers import Array
from simparallel.operators.remote import _Remote


class Values:
    """Evaluates each node at most once, in NumPy. With `wide` floats stay in float64 throughout."""

    def __init__(self, tracer: Tracer, wide: bool = False) -> None:
        self.tracer, self.wide = tracer, wide
        self._known: dict[Value, Array] = {}
        self._leaves: dict[Value, Leaf] = {}

    def of(self, wanted: Value) -> Array:
        known, pending = self._known, [wanted]
        leaves = self.tracer.graph.leaves[len(self._leaves) :]
        self._leaves.update({leaf.value: leaf for leaf in leaves})
        with np.errstate(all="ignore"):
            while pending:
                value, node = pending[-1], pending[-1].node
                if value in known:
                    pending.pop()
                elif node is None:
                    leaf = self._leaves[value]
                    given = self.tracer.known.get(leaf.key)
                    known[value] = reference.wide(leaf.load() if given is None else given)
                elif missing := [x for x in node.inputs if x not in known]:
                    pending += missing
                else:
                    inputs = [known[x] for x in node.inputs]
                    found = reference.evaluate(node, inputs)
                    found = found if self.wide else reference.rounded(node, inputs, found)
                    known.update(zip(node.outputs, found))
            return known[wanted] if self.wide else known[wanted].astype(wanted.dtype, copy=False)


def arrival(
    graph: Graph,
    name: str,
    sent: Value | None,
    spec: Spec,
    load: Callable[[], Array],
    backward: Callable[[Value | None], Value | None] | None,
) -> Value:
    """Record that a collective turned `sent` into what `load` gives."""

    def refuse(_: Value | None) -> None:
        raise Unsupported(f"A second derivative through {name} is not supported.")

    received = graph.leaf("constant", f"{name} {len(graph.leaves)}", spec, load)
    label, graph.label = graph.label, graph.label or name
    result: Value = _Remote(backward=backward or refuse)(sent or received, received)
    graph.label = label
    return result
