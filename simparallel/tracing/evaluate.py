"""Values of a trace that is still in progress, for guards and collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from simparallel import reference
from simparallel.bus import Shards, SimulatedBus
from simparallel.driver import Known
from simparallel.dtypes import DType, widened
from simparallel.graph import Graph, Leaf, Node, Value
from simparallel.host.buffers import frozen
from simparallel.host.types import Array
from simparallel.planner.placement import Placement
from simparallel.planner.program import Compute, Slot
from simparallel.runtime.calls import KernelCall


class InProgress(Protocol):
    """A Tracer, as far as an evaluator needs it."""

    graph: Graph
    known: Known


class Values:
    """Evaluates each node at most once, by its reference. With `wide` floats stay in float64."""

    def __init__(self, tracer: InProgress, *, wide: bool = False) -> None:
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
                    known[value] = self._held(value, leaf.load() if given is None else given)
                elif missing := [x for x in node.inputs if x not in known]:
                    pending += missing
                else:
                    known.update(zip(node.outputs, self._evaluate(node)))
            return known[wanted].astype(self._dtype(wanted), copy=False)

    def _dtype(self, value: Value) -> DType:
        return widened(value.dtype) if self.wide else value.dtype

    def _held(self, value: Value, array: Array) -> Array:
        """A leaf's data, as `_evaluate` takes it."""
        return reference.wide(array)

    def _evaluate(self, node: Node) -> Sequence[Array]:
        inputs = [self._known[x] for x in node.inputs]
        found = reference.evaluate(node, inputs)
        return found if self.wide else reference.rounded(node, inputs, found)


class KernelValues(Values):
    """Evaluates each node as one rank does: by its kernel."""

    def __init__(self, tracer: InProgress, *, wide: bool = False) -> None:
        super().__init__(tracer, wide=wide)
        self._bus = SimulatedBus(1)

    def _held(self, value: Value, array: Array) -> Array:
        return frozen(np.array(array, self._dtype(value), order="C"))

    def _evaluate(self, node: Node) -> Sequence[Array]:
        if not (node.op.kernel or node.op.view):
            return self._expand(node)
        unsplit = Placement(node.rule.form, {}, range(1), "even")
        reads = [Slot(x.shape, self._dtype(x), at) for x, at in zip(node.inputs, unsplit.inputs)]
        writes = [Slot(x.shape, self._dtype(x), at) for x, at in zip(node.outputs, unsplit.outputs)]
        held: dict[Slot, Shards] = {slot: [self._known[x]] for slot, x in zip(reads, node.inputs)}
        KernelCall(Compute(node, unsplit, reads, writes), self._bus).run(held)
        return [held[slot][0] for slot in writes]

    def _expand(self, node: Node) -> Sequence[Array]:
        with Graph() as inner:
            inner.site = node.site
            found = node.op.expand(*node.inputs)
        for part in inner.nodes:
            self._known.update(zip(part.outputs, self._evaluate(part)))
        results = found if isinstance(found, tuple | list) else [found]
        return [self._known[value] for value in results]
