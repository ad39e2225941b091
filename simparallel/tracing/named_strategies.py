"""Puts the strategies that were given by operator name on a traced graph, as `shard` would."""

from __future__ import annotations

import difflib

from simparallel.graph import Graph, Node
from simparallel.planner.given_layouts import INPUTS, OUTPUTS
from simparallel.planner.strategy_file import Counts, Named


def impose(entries: tuple[Named, ...], graph: Graph) -> None:
    """Give the named operators these strategies, in place of those in the network's code."""
    nodes = {node.name: node for node in graph.nodes}
    for name, strategy, out_strategy, origin in entries:
        node = nodes.get(name)
        if node is None:
            known = [x.name for x in graph.nodes if x.inputs and not x.follows]
            close = difflib.get_close_matches(name, known, 3, 0.5)
            advice = "Did you mean {}?" if close else "Its operators include {}."
            names = (" or " if close else ", ").join(map(repr, close or known[:5]))
            raise ValueError(
                f"{origin}: the network has no operator named {name!r}. {advice.format(names)}"
            )
        if node.adjoint or not node.inputs or (node.op.follows and node.strategy is None):
            raise ValueError(f"{origin}: {node} takes no strategy; it follows its neighbours.")
        _replace(node, strategy, out_strategy)


def _replace(node: Node, strategy: Counts, out_strategy: Counts | None) -> None:
    """The layouts and the out_strategy in the code belong to the in_strategy beside them."""
    same = node.strategy is not None and _of_tensors(strategy) == _of_tensors(node.strategy)
    node.strategy = strategy
    if not same or out_strategy not in (None, node.out_strategy):
        node.out_strategy = out_strategy or None
        stale = (OUTPUTS,) if same else (INPUTS, OUTPUTS)
        node.attributes = {key: x for key, x in node.attributes.items() if key not in stale}


def _of_tensors(strategy: Counts) -> list[tuple[int, ...]]:
    """Without the empty entries of scalars, which may be left out."""
    return [counts for counts in strategy if counts]
