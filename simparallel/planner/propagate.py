"""Placements for nodes without a strategy. Any placement is correct; these avoid needless moves."""

from __future__ import annotations

from collections.abc import Sequence

from simparallel.graph import Node, Value
from simparallel.host.memo import Memo
from simparallel.layout import Axes, ways
from simparallel.planner.placement import Dims, Placement, adopt

_INHERITED = Memo[tuple[Placement, ...]]()


def inherit(
    nodes: Sequence[Node], known: dict[Value, Dims], ranks: range, split: str
) -> tuple[Placement, ...]:
    """Place the nodes that stand for one operator, given the axes of some of their operands.

    A backward pass, or an expansion, thus works on the axes of the operator it comes from.
    """
    operands: list[Value] = []
    signatures = []
    for node in nodes:
        operands += node.inputs + node.outputs
        signatures.append(node.rule.signature(len(ranks)))
    # Equal keys mean nodes of the same forms, joined alike, with the same axes known.
    joints = []
    if len(nodes) > 1:
        place_of = {value: place for place, value in enumerate(operands)}
        joints = [place_of[value] for value in operands]
    key = (ranks, split, *signatures, *joints, *map(known.get, operands))
    placements = _INHERITED.get(key)
    if placements is None:
        placements = _inherit(nodes, known, ranks, split)
        # Signatures tell only what the divisors of the number of ranks divide.
        if not any(len(ranks) % ways(axes) for dims in known.values() for axes in dims):
            _INHERITED.keep(key, placements)
    return placements


def _inherit(
    nodes: Sequence[Node], known: dict[Value, Dims], ranks: range, split: str
) -> tuple[Placement, ...]:
    """Axes spread forward from the known operands, and then back from what users want."""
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
        placements.append(Placement(node.rule.form, axes, ranks, split))
        wanted.update(zip(node.inputs, placements[-1].input_dims))
    return tuple(reversed(placements))
