"""MindSpore's rule for a parameter that the network only reshapes."""

from __future__ import annotations

from simparallel.graph import Graph, Node, Value
from simparallel.planner import strategy
from simparallel.planner.rulebook import Refusal
from simparallel.planner.settings import Settings


def only_reshaped(graph: Graph, settings: Settings) -> set[Value]:
    """The parameters that no operator lays out, which are split over all ranks on dimension 0."""
    applies = settings.partitions and settings.rulebook.splits_reshaped_parameters
    if not (applies and graph.has("Reshape")):
        return set()
    users: dict[Value, list[Node]] = {leaf.value: [] for leaf in graph.state.values()}
    for node in graph.nodes:
        if graph.in_network(node):
            for value in users.keys() & node.inputs:
                users[value].append(node)
    found, devices = set(), settings.stage_devices
    for name, leaf in graph.state.items():
        value = leaf.value
        if value.ndim and {node.kind for node in users[value]} == {"Reshape"}:
            if value.shape[0] % devices and settings.rulebook.reshaped_parameters_must_divide:
                reason = (
                    f"alone uses the parameter {name!r} {value.shape}, so MindSpore splits "
                    f"that {devices} ways on dimension 0, which {devices} does not divide"
                )
                raise strategy.error(users[value][0], Refusal("reshape-parameter", reason))
            found.add(value)
    return found
