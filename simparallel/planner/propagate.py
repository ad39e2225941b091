"""Placements for nodes without a strategy. Any placement is correct; these avoid needless moves."""

from __future__ import annotations

from collections.abc import Sequence

from simparallel.graph import Node, Value
from simparallel.layout import Axes
from simparallel.planner.placement import Dims, Placement, adopt


def inherit(
    nodes: Sequence[Node], known: dict[Value, Dims], ranks: range, split: str
) -> list[Placement]:
    """Place the nodes that stand for one operator, given the axes of some of their operands.

    A backward pass, or an expansion, thus works on the axes of the operator it comes from.
    """
    chosen: list[dict[str, Axes]] = []
    found = dict(known)
    for node in nodes:
        rule, axes = node.rule, dict[str, Axes]()
        for letters, value in zip(rule.inputs + rule.outputs, node.inputs + node.outputs):
            if value in found:
                adopt(rule, axes, letters, found[value], split)
        chosen.append(axes)
        if len(nodes) > 1:
            for letters, value in zip(rule.outputs, node.outputs):
                found[value] = tuple([axes.get(rule.factor(letter), ()) for letter in letters])
    placements: list[Placement] = []
    wanted: dict[Value, Dims] = {}
    for node, axes in zip(reversed(nodes), reversed(chosen)):
        for letters, value in zip(node.rule.outputs, node.outputs):
            if value in wanted:
                adopt(node.rule, axes, letters, wanted[value], split)
        placements.append(Placement(node.rule, axes, ranks, split))
        wanted.update(zip(node.inputs, [layout.dims for layout in placements[-1].inputs]))
    return placements[::-1]
