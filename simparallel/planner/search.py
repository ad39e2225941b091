"""auto_parallel: chooses the strategies that were not given."""

from __future__ import annotations

from simparallel.graph import Graph, Node, Value
from simparallel.layout import Layout
from simparallel.planner import cost, dataset
from simparallel.planner import strategy as strategies
from simparallel.planner.partition import takes_strategy
from simparallel.planner.placement import Placement
from simparallel.planner.propagate import inherit
from simparallel.planner.rulebook import Strategy, entry_for
from simparallel.planner.settings import Settings


def choose(graph: Graph, settings: Settings, fixed: dict[Node, Strategy]) -> dict[Node, Strategy]:
    """In trace order, give each node the strategy that is cheapest after those before it."""
    ranks = range(settings.devices)
    held = dataset.input_layouts([x for x in graph.leaves if x.kind == "input"], settings, ranks)
    state = {leaf.value for leaf in graph.state.values()}
    chosen = {}
    for node in graph.nodes:
        if takes_strategy(node, settings):
            options = [fixed[node]] if node in fixed else _candidates(node, settings)
            placements = [strategies.place(node, option, settings, ranks) for option in options]
            placement = min(placements, key=lambda p: _price(node, p, held, state, settings))
            chosen[node] = options[placements.index(placement)]
            for value, layout in zip(node.inputs, placement.inputs):
                held.setdefault(value, layout)
        elif node.phase == "forward":
            known = {value: held[value].dims for value in node.inputs if value in held}
            (placement,) = inherit([node], known, ranks, settings.split)
        else:
            continue
        held.update(zip(node.outputs, [x.with_dims(x.dims) for x in placement.outputs]))
    return chosen


def _candidates(node: Node, settings: Settings) -> list[Strategy]:
    searched = entry_for(node).searched
    among = searched(node) if searched and settings.mindspore else ""
    options = strategies.legal(node, settings, settings.devices, among)
    if not options:
        batch = strategies.default(node, settings, settings.devices)
        for refusal in strategies.refusals(node, batch, settings, settings.devices):
            raise strategies.refuse(node, refusal, batch, settings, settings.devices)
    return options


def _price(
    node: Node,
    placement: Placement,
    held: dict[Value, Layout],
    state: set[Value],
    settings: Settings,
) -> float:
    total = cost.compute_seconds(node, placement)
    for value, layout in zip(node.inputs, placement.inputs):
        if value in state and settings.mindspore and held.get(value, layout) != layout:
            return float("inf")
        total += cost.move_seconds(value, held.get(value, layout), layout, settings)
    for value, layout in zip(node.outputs, placement.outputs):
        total += cost.move_seconds(value, layout, layout.with_dims(layout.dims), settings)
    return total
