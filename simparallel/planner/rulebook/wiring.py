"""The groups of ranks that Ascend's servers, of 8 devices each, can join in a collective."""

from __future__ import annotations

from collections.abc import Iterable

from simparallel.bus import Event
from simparallel.errors import StrategyError
from simparallel.graph import Graph
from simparallel.layout.redistribute import EXCHANGES

_SERVER = 8


def is_wired(group: Iterable[int]) -> bool:
    """A group uses the same devices of each server, in one of a few patterns of its two halves."""
    servers: dict[int, list[int]] = {}
    for rank in sorted(group):
        servers.setdefault(rank // _SERVER, []).append(rank % _SERVER)
    first, *others = servers.values()
    if any(devices != first for devices in others):
        return False
    low, high = [d for d in first if d < 4], [d - 4 for d in first if d >= 4]
    return len(first) in (1, 2, 4, 8) and (not low or not high or low == high)


def require_wiring(graph: Graph, collectives: Iterable[Event]) -> None:
    for event in collectives:
        for group in () if event.kind in EXCHANGES else event.groups:
            if not is_wired(group):
                kinds = {node.name: node.kind for node in graph.nodes}
                raise StrategyError(
                    f"The {event.phase} {event.kind} of '{event.operator}' joins the ranks "
                    f"{group}, which Ascend's servers cannot (rule wiring). Another device_target "
                    "can.",
                    rule="wiring",
                    operator=kinds.get(event.operator, ""),
                    name=event.operator,
                )
