"""Turns a partitioned graph into a Program. This is where all communication is inserted."""

from __future__ import annotations

from collections.abc import Sequence

from simparallel.bus import Cause, Collective
from simparallel.dtypes import widened
from simparallel.graph import Graph, Node, Value
from simparallel.layout import Layout, redistribute
from simparallel.operators.accumulate import Accumulate, total
from simparallel.planner.partition import Partition
from simparallel.planner.pending import expands, in_place
from simparallel.planner.placement import Placement
from simparallel.planner.program import (
    Compute,
    Finished,
    Instruction,
    Moved,
    Program,
    Slot,
    Transfer,
)
from simparallel.planner.propagate import inherit


def lower(partition: Partition, *, float64: bool = False, observed: bool = False) -> Program:
    """With `float64` every float is widened. With `observed` there are marks for a checker."""
    return Lowering(partition, float64=float64, observed=observed).program()


class Lowering:
    """Emits each node's kernel, and the moves that fetch its inputs and take its outputs home."""

    def __init__(self, partition: Partition, *, float64: bool, observed: bool) -> None:
        self.partition, self.float64, self.observed = partition, float64, observed
        self.policy = partition.settings.policy
        self.instructions: list[Instruction] = []
        # Each value's slot in its home layout, and in every layout that it has been moved to.
        self.homes: dict[Value, Slot] = {}
        self.copies: dict[tuple[Slot, Layout], Slot] = {}

    def program(self) -> Program:
        partition, graph, held = self.partition, self.partition.graph, self.homes
        for leaf in graph.leaves:
            held[leaf.value] = self.slot(leaf.value, partition.home(leaf.value))
        leaves = dict(held)
        for node in graph.nodes:
            lowering = self.sum_in_groups if type(node.op) is Accumulate else self.node
            placement, homes = partition.placements[node], []
            for value in node.outputs:
                homes.append(partition.homes[value])
            lowering(node, placement, homes, (node.owner, node.phase))
            if self.observed:
                inputs, outputs = [], []
                for value in node.inputs:
                    inputs.append(held[value])
                for value in node.outputs:
                    outputs.append(held[value])
                self.instructions.append(Finished(node, placement, inputs, outputs))
        results = []
        for result in graph.results:
            slot, layout = held[result.value], partition.result_layout(result)
            if slot.layout is not layout:
                maker = result.value.node
                cause = (maker.owner, maker.phase) if maker else (str(result.key), "forward")
                slot = self.fetch(slot, layout, cause)
            results.append(slot)
        return Program(self.instructions, leaves, results)

    def slot(self, value: Value, layout: Layout) -> Slot:
        return Slot(value.shape, widened(value.dtype) if self.float64 else value.dtype, layout)

    def node(self, node: Node, placement: Placement, homes: Sequence[Layout], cause: Cause) -> None:
        held = self.homes
        if expands(node, placement):
            outputs = self.expansion(node, placement, cause)
        else:
            inputs, outputs = [], []
            for operand, value in enumerate(node.inputs):
                slot, layout = held[value], placement.inputs[operand]
                if slot.layout is not layout:
                    slot = self.fetch(slot, layout, cause)
                if node.rule.tied:
                    slot = self.fetch(slot, placement.with_halo(node.rule, operand), cause)
                inputs.append(slot)
            for index, value in enumerate(node.outputs):
                outputs.append(self.slot(value, placement.outputs[index]))
            self.instructions.append(Compute(node, placement, inputs, outputs))
        for index, value in enumerate(node.outputs):
            held[value] = self.fetch(outputs[index], homes[index], cause)

    def sum_in_groups(
        self, node: Node, placement: Placement, homes: Sequence[Layout], cause: Cause
    ) -> None:
        """Add the terms that lie alike where they are. Only these sums are reduced or moved."""

        def add(terms: Sequence[Value], layout: Layout) -> Value:
            with Graph() as inner:
                inner.site = node.site
                result = total(terms)
            for part in inner.nodes:
                self.node(part, in_place(part, layout), [layout], cause)
            return result

        groups: dict[Layout | int, list[Value]] = {}
        for index, value in enumerate(node.inputs):
            layout = self.homes[value].layout
            # A term that other nodes may read is moved by itself, so that they share the move.
            grouped = value in self.partition.deferrable or layout == placement.outputs[0]
            groups.setdefault(layout if grouped else index, []).append(value)
        if tuple(groups) == placement.outputs:
            return self.node(node, placement, homes, cause)
        sums = []
        for terms in groups.values():
            sums.append(add(terms, self.homes[terms[0]].layout))
            if len(terms) == 1 and (maker := terms[0].node):  # it answers for its own move
                self.fetch(self.homes[terms[0]], placement.outputs[0], (maker.owner, node.phase))
        # Even a single group's sum goes through the placement, as the cost model expects.
        result = self.fetch(
            self.homes[add(sums, placement.outputs[0])], placement.outputs[0], cause
        )
        self.homes[node.outputs[0]] = self.fetch(result, homes[0], cause)

    def expansion(self, node: Node, placement: Placement, cause: Cause) -> list[Slot]:
        """Lower the simpler operators that stand for a node, on the node's own axes."""
        with Graph() as inner:
            inner.site = node.site
            found = node.op.expand(*node.inputs)
        results = found if isinstance(found, tuple | list) else [found]
        known = {value: layout.dims for value, layout in zip(results, placement.outputs)}
        known |= {value: layout.dims for value, layout in zip(node.inputs, placement.inputs)}
        placements = inherit(inner.nodes, known, placement.ranks, placement.split)
        for part, placed in zip(inner.nodes, placements):
            self.node(part, placed, [x.with_dims(x.dims) for x in placed.outputs], cause)
        return [self.homes[value] for value in results]

    def fetch(self, slot: Slot, layout: Layout, cause: Cause) -> Slot:
        """The same value in another layout, moved there once however many nodes need it."""
        now = slot.layout
        # Most layouts that differ do so in `dims`, which is far quicker to compare.
        if now is layout or (now.dims == layout.dims and now == layout):
            return slot
        result = self.copies.get((slot, layout))
        if result is None:
            result = seen = slot
            for move in redistribute(slot.shape, now, layout, self.policy):
                source, result = result, Slot(slot.shape, slot.dtype, move.target)
                collective = Collective.of(move, slot.shape)
                self.instructions.append(Transfer(move, collective, cause, [source], [result]))
                if self.observed and not move.target.partial:
                    self.instructions.append(Moved(cause, [seen, result]))
                    seen = result
            self.copies[slot, layout] = result
        return result
