"""Gives every node a placement, and every value the layout in which it lives."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from simparallel.errors import StrategyError
from simparallel.graph import Adjoint, Graph, Leaf, Node, Result, Value
from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.operators.accumulate import Accumulate, MicroBatch
from simparallel.planner import dataset, optimizer_shards, pending, reshaped, stages
from simparallel.planner import strategy as strategies
from simparallel.planner.placement import Dims, Placement
from simparallel.planner.propagate import inherit
from simparallel.planner.rulebook import Refusal, Strategy
from simparallel.planner.settings import Settings


def takes_strategy(node: Node, settings: Settings) -> bool:
    """Whether a node is placed by a strategy, given or not, and not by its neighbours."""
    if not settings.partitions or not node.inputs:
        return False
    if node.strategy is None:
        return not node.follows
    return not (node.kind == "Cast" and settings.mode == "semi_auto_parallel")


def fixed_strategies(graph: Graph, settings: Settings) -> dict[Node, Strategy]:
    """The given strategies, and in semi_auto_parallel the default ones; all found legal."""
    devices = settings.devices
    if not settings.partitions:
        if sharded := [node for node in graph.nodes if node.strategy is not None]:
            message = f"Strategies are ignored in {settings.mode} mode."
            if settings.mode == "stand_alone":
                message += " A cell runs in it until set_auto_parallel() marks it."
            warnings.warn_explicit(message, UserWarning, *(sharded[0].site or (__file__, 0)))
        return {}
    counts = settings.rulebook.device_counts
    if not counts.include(devices):
        raise StrategyError(
            f"MindSpore runs on {counts.words}, not {devices} (rule G6). rules='any' takes any "
            "count.",
            rule="G6",
        )
    searched = settings.mode == "auto_parallel"
    if searched and not settings.rulebook.can_search(settings.search_mode, devices):
        raise StrategyError(
            f"{settings.search_mode} needs 2**n ranks, not {devices} (rule search-devices).",
            rule="search-devices",
        )
    stages.require_equal_stages(settings)
    devices, chosen = settings.stage_devices, {}
    for node in graph.nodes:
        if not takes_strategy(node, settings):
            continue
        if node.kind == "Reshape":
            reason = f"takes no strategy, but was given {node.strategy}: it follows its neighbours"
            raise strategies.error(node, Refusal("reshape-strategy", reason))
        strategy = strategies.given(node)
        if strategy is None:
            if settings.mode == "auto_parallel":
                continue
            strategy = strategies.default(node, settings, devices)
        for refusal in strategies.refusals(node, strategy, settings, devices):
            raise strategies.refuse(node, refusal, strategy, settings, devices)
        chosen[node] = strategy
    for node, strategy in chosen.items():
        for refusal in strategies.late_refusals(node, strategy, settings, devices):
            raise strategies.refuse(node, refusal, strategy, settings, devices)
    return chosen


class Partition:
    """`placements` by node, and `homes`: the layout in which each value waits for its users.

    A home has no pending reduction, unless the value is on its way to a sum of gradients.
    `gathered` has the layout in which the network uses each parameter that the optimizer shards.
    `deferrable` has the gradients that may stay unreduced, each with the sum that it is part of.

    The search replays each `_step` for every combination of strategies that it reads. So whatever
    depends on a strategy is worked out in a step that reads little, and kept in a dict attribute.
    """

    def __init__(self, graph: Graph, settings: Settings, chosen: Mapping[Node, Strategy]) -> None:
        self.graph, self.settings, self.chosen = graph, settings, chosen
        self.ranks = range(settings.devices)
        self.placements: dict[Node, Placement] = {}
        # The layout in which a value's first user with a strategy needs it, seen through followers.
        self._wanted: dict[Value, Layout] = {}
        self._first_users: dict[tuple[Value, range], tuple[Node, Layout]] = {}
        self._stages = stages.stage_ranks(graph, settings)
        self.homes = self._input_layouts()
        self.gathered: dict[Value, Layout] = {}
        self._shardable = self._shardable_parameters()
        self.deferrable = pending.deferrable(graph, settings)
        self._constants = {leaf.value for leaf in graph.leaves if leaf.kind == "constant"}
        self._names = {leaf.value: name for name, leaf in graph.state.items()}
        self._only_reshaped = reshaped.only_reshaped(graph, settings)
        self._live = set(graph.nodes)
        self._place_all()

    def _place_all(self) -> None:
        """First the nodes that have a strategy, then the others in trace order."""
        place_chosen, note_uses = self._step(self._place_chosen), self._step(self._note_uses)
        place, pass_sums = self._step(self._place), self._step(self._pass_sums)
        settle, require_one_layout = self._step(self._settle), self._step(self._require_one_layout)
        for node in self.chosen:
            place_chosen(node)
        for node in reversed(self.graph.nodes):
            note_uses(node)
        for node in self.graph.nodes:
            if node not in self.chosen:
                place(node)
                if self.deferrable and self._may_pass_sums(node):
                    pass_sums(node)
            for value in node.outputs:
                settle(node, value)
        if self.settings.rulebook.one_layout_per_parameter:
            for node in self.chosen:
                require_one_layout(node)

    def _step(self, step: Callable[..., None]) -> Callable[..., Any]:
        """A method as it is to be run. The search runs it under all choices."""
        return step

    def ranks_of(self, item: Node | Value) -> range:
        """The ranks that run a node or hold a leaf, whatever the strategies: its stage, or all."""
        return self._stages.get(item, self.ranks)

    def home(self, value: Value) -> Layout:
        if value not in self.homes:  # a leaf, placed when it is first needed
            self.homes[value] = self._leaf_layout(value)
        return self.homes[value]

    def as_used(self, value: Value) -> Layout:
        """A value's home, as it would be without optimizer sharding."""
        home = self.home(value)
        return self.gathered[value] if value in self._shardable and value in self.gathered else home

    def copies(self, leaf: Value) -> int:
        """The value of a "copies" leaf."""
        assert leaf.like is not None
        return self.as_used(leaf.like).copies

    def load(self, leaf: Leaf) -> Array:
        """A leaf's global value in a step of this partition."""
        if leaf.kind == "copies":
            return np.array(self.copies(leaf.value), leaf.value.dtype)
        return leaf.load()

    def _input_layouts(self) -> dict[Value, Layout]:
        inputs = [leaf for leaf in self.graph.leaves if leaf.kind == "input"]
        if not self._stages:
            return dataset.input_layouts(inputs, self.settings, self.ranks)
        layouts = dataset.input_layouts(inputs, self.settings, range(self.settings.stage_devices))
        return {x: dataclasses.replace(at, ranks=self.ranks_of(x)) for x, at in layouts.items()}

    def _shardable_parameters(self) -> set[Value]:
        found = optimizer_shards.shardable(self.graph, self.settings)
        if found and self._stages and self.settings.rulebook.keeps_shared_parameters_whole:
            for node in self.graph.nodes:
                if node.phase == "forward":
                    found -= {x for x in node.inputs if self.ranks_of(x) != self.ranks_of(node)}
        return found

    def _leaf_layout(self, value: Value) -> Layout:
        if value.like:
            layout = self.home(value.like)
            if value.shape == value.like.shape:
                return layout
            # Optimizer state with one number per row or column of its parameter.
            sizes = zip(layout.dims, value.shape, value.like.shape)
            return layout.with_dims(tuple([axes if a == b else () for axes, a, b in sizes]))
        ranks = self.ranks_of(value)
        if value in self._only_reshaped:
            layout = dataset.batch_split(value, ranks, self.settings.split)
        elif value in self._wanted and value not in self._constants:
            layout = self._wanted[value]
            layout = layout if layout.ranks == ranks else dataclasses.replace(layout, ranks=ranks)
        else:
            layout = dataset.whole(value, ranks, self.settings.split)
        if value in self._shardable and (
            parts := optimizer_shards.sharded(value, layout, self.settings)
        ):
            self.gathered[value] = layout
            return parts
        return layout

    def result_layout(self, result: Result) -> Layout:
        """As in MindSpore, a graph that does not train returns its outputs as its inputs came."""
        settings, value = self.settings, result.value
        if result.role != "output" or not settings.rulebook.outputs_lie_like_inputs:
            return self.home(result.like or value)
        ranks = self.ranks_of(value.node or value)
        if not self.graph.losses:
            if settings.dataset_strategy == "full_batch":
                return dataset.whole(value, ranks, settings.split)
            if settings.dataset_strategy == "data_parallel":
                return dataset.batch_split(value, ranks, settings.split)
        if value.node and value.node.kind == "Reshape":
            return dataset.whole(value, ranks, settings.split)
        return self.home(result.like or value)

    def _place_chosen(self, node: Node) -> None:
        ranks = self.ranks_of(node)
        self.placements[node] = strategies.place(node, self.chosen[node], self.settings, ranks)

    def _note_uses(self, node: Node) -> None:
        """Users are seen last to first, so the layout that the first one wants is what stays."""
        wanted, placement = self._wanted, self.placements.get(node)
        if placement is None and node.phase == "forward" and node.op.follows:
            known = {value: wanted[value].dims for value in node.outputs if value in wanted}
            if known and not node.op.writes:
                (placement,) = inherit([node], known, self.ranks_of(node), self.settings.split)
        if placement:
            wanted.update(zip(reversed(node.inputs), reversed(placement.inputs)))

    def _place(self, node: Node) -> None:
        if not node.adjoint:
            self._place_follower(node)
        elif node not in self.placements:
            self._place_backward(node.adjoint)

    def _place_follower(self, node: Node) -> None:
        # The network works on whole parameters, and the code around it on the optimizer's parts.
        held = self.as_used if self.graph.in_network(node) else self.home
        operands = node.inputs
        if isinstance(node.op, Accumulate):  # its terms may lie anywhere
            operands = (node.outputs[0].like or operands[0],)
        layouts, known = [], {}
        for value in operands:
            layout = held(value)
            layouts.append(layout)
            known[value] = layout.dims
        for value in node.outputs:
            if value.like:
                known[value] = self.home(value.like).dims
            elif value in self._wanted:
                known[value] = self._wanted[value].dims
            elif isinstance(node.op, MicroBatch):
                known[value] = known[node.inputs[0]]
        (placement,) = inherit([node], known, self.ranks_of(node), self.settings.split)
        for operand, layout in enumerate(layouts):
            if layout.ranges:
                placement = placement.keeping_blocks(operand, layout)
        self.placements[node] = placement

    def _place_backward(self, adjoint: Adjoint) -> None:
        forward = adjoint.forward
        placement = self.placements[forward]
        # Each gradient lies as its tensor did. An absent one is None, which is no node's operand.
        inputs, outputs = placement.input_dims, placement.output_dims
        values = (*adjoint.gradients, *forward.inputs, *forward.outputs, *adjoint.upstream)
        known: dict[Any, Dims] = dict(zip(values, inputs + inputs + outputs + outputs))
        nodes = [node for node in adjoint.nodes if node in self._live]
        placements = inherit(nodes, known, placement.ranks, placement.split)
        self.placements.update(zip(nodes, placements))

    def _may_pass_sums(self, node: Node) -> bool:
        if not (pending.passes_sums(node) and all(x in self.deferrable for x in node.inputs)):
            return False
        return node.kind != "Accumulate" or node.outputs[0] in self.deferrable

    def _pass_sums(self, node: Node) -> None:
        """If all of a node's inputs are pending sums in one layout, it works on their terms."""
        layout, *others = {self.homes[value] for value in node.inputs}
        if layout.partial and not others:
            placement = pending.in_place(node, layout)
            if placement.inputs[0] == layout:
                self.placements[node] = placement

    def _defers(self, node: Node, value: Value) -> bool:
        """Whether a value that could stay as its node leaves it does so."""
        placement = self.placements[node]
        layout = placement.outputs[node.outputs.index(value)]
        if layout.reduction != "sum" or pending.expands(node, placement):
            return False
        parameter = self.deferrable[value].like
        if parameter in self._shardable and self.settings.gradient_accumulation_shard:
            # Each term is scattered at once, so that no rank holds a whole sum.
            return value.like is not parameter or self.as_used(parameter) == self.home(parameter)
        return True

    def _settle(self, node: Node, value: Value) -> None:
        """Give one output of a placed node its home."""
        index = node.outputs.index(value)
        if value in self.deferrable and self._defers(node, value):
            self.homes[value] = self.placements[node].outputs[index]
            return
        layout = self.home(value.like) if value.like else self.placements[node].settled(index)
        self.homes[value] = layout.with_dims(layout.dims) if layout.partial else layout
        asked = node.out_strategy is not None and index == 0 and node in self.chosen
        if asked and self.settings.reads_out_strategies:
            placement = self.placements[node]
            self.homes[value] = strategies.scattered_output(node, placement, self.settings)

    def _require_one_layout(self, node: Node) -> None:
        """MindSpore gives a parameter one layout for all its users."""
        for value, layout in zip(node.inputs, self.placements[node].inputs):
            while value.node and value.node.kind == "Cast" and value.node not in self.chosen:
                value = value.node.inputs[0]
            if value not in self._names:
                continue
            user, held = self._first_users.setdefault((value, self.ranks_of(node)), (node, layout))
            if held.dims != layout.dims:
                reason = (
                    f"needs the parameter {self._names[value]!r} as {layout}, but {user} needs it "
                    f"as {held}; MindSpore never redistributes a parameter (rules='any' does)"
                )
                raise strategies.error(node, Refusal("G8", reason))
