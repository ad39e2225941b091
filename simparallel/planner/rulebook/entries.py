"""The form of an operator's entry in the rulebook."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from simparallel.graph import Node, Window
from simparallel.planner.placement import Placement

Strategy = tuple[tuple[int, ...], ...]


class Refusal(NamedTuple):
    """A broken rule: its id, and a reason that continues a sentence about the operator."""

    rule: str
    reason: str


@dataclass(frozen=True)
class Hazard:
    """A place where MindSpore's sharded numbers would depart from the unsharded ones."""

    kind: str
    operator: str
    message: str

    def __str__(self) -> str:
        return f"{self.operator}: {self.message}" if self.operator else self.message


# (node, strategy, devices) to the rules that the strategy breaks. Its form is already valid.
Limits = Callable[[Node, Strategy, int], Iterable[Refusal]]


def no_midway_communication(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    """The default limits: no split that needs a halo, or communication inside the operator."""
    rule = node.rule
    if not (rule.coupled or rule.tied):
        return
    for operand, (letters, counts) in enumerate(zip(rule.described, strategy)):
        for dim, (letter, count) in enumerate(zip(letters, counts)):
            if count > 1 and (letter in rule.coupled or isinstance(rule.tied.get(letter), Window)):
                yield Refusal(
                    "unsplit-axis",
                    f"cannot split dimension {dim} of input {operand} {count} ways: MindSpore "
                    "keeps the dimensions that it works along whole (rules='any' does not)",
                )


def no_limits(node: Node, strategy: Strategy, devices: int) -> Iterable[Refusal]:
    return ()


def batch_only(node: Node, strategy: Strategy, devices: int) -> Iterator[Refusal]:
    """The limits of an operator for which MindSpore has no rule of its own."""
    if strategy[0] and strategy[0] != (devices, *[1] * (len(strategy[0]) - 1)):
        yield Refusal(
            "batch-fallback",
            f"has no sharding rule in MindSpore, so its first input must be split {devices} ways "
            "on dimension 0 and on no other",
        )


class Entry(NamedTuple):
    """How MindSpore treats one operator.

    limits: the rules beyond the general ones. late: those checked after every operator's limits.
    agreement: the id of the rule that inputs split a shared factor alike.
    batch: the factor that the default strategy splits, if not the first input's first.
    searched: the factors that auto_parallel may split, if not all.
    repeat_left: whether repeated calculation takes the first axis of the device matrix.
    device_order: the factors that lead the device matrix, where that depends on the strategy.
    scatters: whether, given no out_strategy, it scatters a pending sum on dimension 0.
    out_limits: the rules for a strategy that comes with an out_strategy.
    out_strategy: whether it accepts one. hazards: what would go wrong with a placement.
    """

    limits: Limits = no_midway_communication
    late: Limits = no_limits
    agreement: str = "agreement"
    batch: Callable[[Node], str] | None = None
    searched: Callable[[Node], str] | None = None
    repeat_left: Callable[[Node, Strategy], bool] | None = None
    out_strategy: bool = False
    hazards: Callable[[Node, Placement], Iterable[Hazard]] | None = None
    device_order: Callable[[Node, Strategy], str] | None = None
    scatters: Callable[[Node, Strategy], bool] | None = None
    out_limits: Limits = no_limits

    def without_limits(self) -> Entry:
        """The same default strategy, device matrix and hazards, with nothing more refused."""
        return self._replace(
            limits=no_limits,
            late=no_limits,
            out_limits=no_limits,
            out_strategy=True,
            searched=None,
            scatters=None,
        )
