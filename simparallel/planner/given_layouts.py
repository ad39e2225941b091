"""Strategies that are given as layouts, which also say on which axes of ranks each split lies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from simparallel.errors import Unsupported
from simparallel.graph import Node
from simparallel.layout import Axes, Layout
from simparallel.layout.layout import coordinates
from simparallel.planner.rulebook import Refusal
from simparallel.planner.settings import Settings, is_strategy, require_strategy

# The keys of a node's attributes under which its layouts are kept.
INPUTS, OUTPUTS = "in_layout", "out_layout"
# The key that marks a node as one turn of an interleaved operator.
INTERLEAVED = "interleaved"


def as_counts(strategy: Any, name: str) -> tuple[Any, tuple[Layout, ...] | None]:
    """A strategy in either form as tuples of counts, and its layouts if it has them."""
    if strategy is None:
        return None, None
    if is_strategy(strategy):
        return strategy, None
    if not (isinstance(strategy, tuple) and any(isinstance(x, Layout) for x in strategy)):
        require_strategy(strategy, name)
    if not all(isinstance(x, Layout) for x in strategy):
        raise TypeError(f"{name} must hold only layouts or only tuples, not {strategy!r}.")
    for x in strategy:
        if x != Layout(range(x.ranks[0], x.ranks[0] + len(x.ranks)), x.dims):
            raise Unsupported(f"{name} takes plain even splits over ranks in order, not {x!r}.")
    return tuple(x.splits for x in strategy), strategy


def alike(first: Axes, second: Axes, devices: int) -> bool:
    """Whether two ways to split a dimension give every rank the same block."""
    return coordinates(devices, first) == coordinates(devices, second)


def _splits(node: Node) -> Iterator[tuple[int, str, Axes]]:
    """(tensor, factor, axes) for each dimension that the node's layouts describe."""
    layouts = [x for x in node.attributes[INPUTS] if x.dims]
    for index, (letters, layout) in enumerate(zip(filter(None, node.rule.described), layouts)):
        for letter, axes in zip(letters, layout.dims):
            yield index, node.rule.factor(letter), axes


def factor_axes(node: Node) -> dict[str, Axes]:
    found = {factor: axes for _, factor, axes in _splits(node) if axes}
    return {factor: found[factor] for factor in node.rule.factors if factor in found}


def lies_on(node: Node, stage: range) -> bool:
    """Whether a node's layouts list a stage's ranks, or their places within it."""
    layouts = (*node.attributes[INPUTS], *node.attributes.get(OUTPUTS, ()))
    return all(layout.ranks[0] in (0, stage[0]) for layout in layouts)


def refusals(node: Node, settings: Settings, devices: int) -> Iterator[Refusal]:
    """The rules that a node's layouts break, once their counts have been found legal."""
    if node.kind in settings.rulebook.without_layouts:
        yield Refusal("layout-operator", "takes no layouts in MindSpore (rules='any' does)")
    for layout in (*node.attributes[INPUTS], *node.attributes.get(OUTPUTS, ())):
        if len(layout.ranks) != devices:
            reason = f"runs on {devices} ranks, but its device matrix has {len(layout.ranks)}"
            yield Refusal("layout-devices", reason)
    seen: dict[str, tuple[int, Axes]] = {}
    for index, factor, axes in _splits(node):
        other, expected = seen.setdefault(factor, (index, axes))
        if not alike(axes, expected, devices):
            reason = f"needs matching dimensions of inputs {other} and {index} on the same axes"
            yield Refusal("layout-agreement", reason)
        for rival, (other, taken) in seen.items():
            if rival != factor and not all(a.independent_of(b) for a in axes for b in taken):
                reason = (
                    f"cannot split unrelated dimensions of inputs {other} and {index} on one axis"
                )
                yield Refusal("layout-axis", reason)


def fits_output(node: Node, layout: Layout) -> bool:
    """Whether a layout with the counts of `out_strategy` also lies on its axes."""
    wanted = node.attributes.get(OUTPUTS)
    pairs = zip(wanted[0].dims, layout.dims) if wanted else ()
    return all(alike(a, b, len(layout.ranks)) for a, b in pairs)
