"""Gives every node a placement, and every value the layout in which it lives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from simparallel.errors import StrategyError
from simparallel.graph import Adjoint, Graph, Node, Value
from simparallel.layout import Layout
from simparallel.operators.state import MeanOverCopies
from simparallel.planner import dataset
from simparallel.planner import strategy as strategies
from simparallel.planner.placement import Placement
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
        if any(node.strategy is not None for node in graph.nodes):
            warnings.warn(f"Strategies are ignored in {settings.mode} mode.", stacklevel=2)
        return {}
    if settings.mindspore and not (devices in (1, 2, 4) or (devices % 8 == 0 and devices <= 4096)):
        raise StrategyError(
            f"MindSpore runs on 1, 2, 4 or a multiple of 8 devices up to 4096, not {devices} "
            "(rule G6). rules='any' takes any count.",
            rule="G6",
        )
    chosen = {}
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
    """`placements` by node, and `homes`: the layout of each value once any reduction is done.

    The search replays each `_step` for every combination of strategies that it reads. So whatever
    depends on a strategy is worked out in a step that reads little, and kept in a dict attribute.
    """

    def __init__(self, graph: Graph, settings: Settings, chosen: Mapping[Node, Strategy]) -> None:
        self.graph, self.settings, self.chosen = graph, settings, chosen
        self.ranks = range(settings.devices)
        self.placements: dict[Node, Placement] = {}
        # The layout in which a value's first user with a strategy needs it, seen through followers.
        self._wanted: dict[Value, Layout] = {}
        self._first_users: dict[Value, tuple[Node, Layout]] = {}
        inputs = [leaf for leaf in graph.leaves if leaf.kind == "input"]
        self.homes: dict[Value, Layout] = dataset.input_layouts(inputs, settings, self.ranks)
        self._constants = {leaf.value for leaf in graph.leaves if leaf.kind == "constant"}
        self._names = {leaf.value: name for name, leaf in graph.state.items()}
        self._live = set(graph.nodes)
        for node in chosen:
            self._step(self._place_chosen, node)
        for node in reversed(graph.nodes):
            self._step(self._note_uses, node)
        for node in graph.nodes:
            if node not in chosen:
                self._step(self._place, node)
            for value in node.outputs:
                self._step(self._settle, node, value)
        if settings.mindspore:
            for node in chosen:
                self._step(self._require_one_layout_per_parameter, node)

    def _step(self, step: Callable[..., None], *arguments: Any) -> None:
        step(*arguments)

    def home(self, value: Value) -> Layout:
        if value not in self.homes:  # a leaf, placed when it is first needed
            if value.like:
                self.homes[value] = self.home(value.like)
            elif value in self._wanted and value not in self._constants:
                self.homes[value] = self._wanted[value]
            else:
                self.homes[value] = dataset.whole(value, self.ranks, self.settings.split)
        return self.homes[value]

    def result_layout(self, role: str, value: Value, like: Value | None) -> Layout:
        """As in MindSpore, a graph that does not train returns its outputs as its inputs came."""
        settings = self.settings
        if role == "output" and settings.mindspore and not self.graph.losses:
            if settings.dataset_strategy == "full_batch":
                return dataset.whole(value, self.ranks, settings.split)
            if settings.dataset_strategy == "data_parallel":
                return dataset.batch_split(value, self.ranks, settings.split)
        if role == "output" and settings.mindspore and value.node and value.node.kind == "Reshape":
            return dataset.whole(value, self.ranks, settings.split)
        return self.home(like or value)

    def _place_chosen(self, node: Node) -> None:
        self.placements[node] = strategies.place(node, self.chosen[node], self.settings, self.ranks)

    def _note_uses(self, node: Node) -> None:
        wanted, placement = self._wanted, self.placements.get(node)
        if placement is None and node.phase == "forward" and node.op.follows:
            known = {value: wanted[value].dims for value in node.outputs if value in wanted}
            if known and not node.op.writes:
                (placement,) = inherit([node], known, self.ranks, self.settings.split)
        if placement:
            wanted.update(zip(reversed(node.inputs), reversed(placement.inputs)))

    def _place(self, node: Node) -> None:
        if not node.adjoint:
            self._place_follower(node)
        elif node not in self.placements:
            self._place_backward(node.adjoint)

    def _place_follower(self, node: Node) -> None:
        known = {value: self.home(value).dims for value in node.inputs}
        for value in node.outputs:
            if value.like:
                known[value] = self.home(value.like).dims
            elif value in self._wanted:
                known[value] = self._wanted[value].dims
        (self.placements[node],) = inherit([node], known, self.ranks, self.settings.split)
        if isinstance(node.op, MeanOverCopies):
            node.op = MeanOverCopies(self.home(node.outputs[0].like or node.inputs[0]).copies)

    def _place_backward(self, adjoint: Adjoint) -> None:
        forward = adjoint.forward
        placement = self.placements[forward]
        inputs, outputs = placement.inputs, placement.outputs
        values = (*adjoint.gradients, *forward.inputs, *forward.outputs, *adjoint.upstream)
        layouts = (*inputs, *inputs, *outputs, *outputs)
        known = {value: layout.dims for value, layout in zip(values, layouts) if value}
        nodes = [node for node in adjoint.nodes if node in self._live]
        self.placements.update(zip(nodes, inherit(nodes, known, placement.ranks, placement.split)))

    def _settle(self, node: Node, value: Value) -> None:
        layout = (
            self.home(value.like)
            if value.like
            else self.placements[node].outputs[node.outputs.index(value)]
        )
        self.homes[value] = layout.with_dims(layout.dims) if layout.partial else layout
        if node.out_strategy is None or value is not node.outputs[0] or node not in self.chosen:
            return
        if not (self.settings.mindspore and self.settings.mode == "auto_parallel"):
            placement = self.placements[node]
            self.homes[value] = strategies.scattered_output(node, placement, self.settings)

    def _require_one_layout_per_parameter(self, node: Node) -> None:
        for value, layout in zip(node.inputs, self.placements[node].inputs):
            while value.node and value.node.kind == "Cast" and value.node not in self.chosen:
                value = value.node.inputs[0]
            if value not in self._names:
                continue
            user, held = self._first_users.setdefault(value, (node, layout))
            if held.dims != layout.dims:
                reason = (
                    f"needs the parameter {self._names[value]!r} as {layout}, but {user} needs it "
                    f"as {held}; MindSpore never redistributes a parameter (rules='any' does)"
                )
                raise strategies.error(node, Refusal("G8", reason))
