"""Everything there is to say about a plan, as the JSON document from which each view is made."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from simparallel.graph import Node, Value
from simparallel.layout import Layout, ways
from simparallel.layout.redistribute import EXCHANGES, lower_bound
from simparallel.planner import PlannedPartition, cost
from simparallel.planner.ledger import CATEGORIES, Shift
from simparallel.planner.program import Slot
from simparallel.planner.rulebook import Hazard
from simparallel.report.traffic import traffic

FORMAT, VERSION = "simparallel-plan", 1
Document = dict[str, Any]


class Facts(NamedTuple):
    """The document, and the layouts that it describes, in its order."""

    document: Document
    layouts: list[Layout]


def gather(partition: PlannedPartition, hazards: Sequence[Hazard]) -> Facts:
    return _Gatherer(partition).facts(hazards)


def notation(layout: Layout) -> str:
    """Such as "[2@4, -] sum over 4@1": n@s cuts n ways, between ranks that are s apart."""

    def show(axes: Any) -> str:
        return "x".join(f"{size}@{stride}" for size, stride in axes) or "-"

    text = f"[{', '.join(map(show, layout.dims))}]"
    if layout.partial:
        text += f" {layout.reduction} over {show(layout.partial)}"
    return f"{text} with halo" if layout.ranges else text


class _Gatherer:
    def __init__(self, partition: PlannedPartition) -> None:
        self.partition, self.ledger = partition, partition.ledger
        self.graph, self.settings = self.partition.graph, self.partition.settings
        self.leaves = {leaf.value: leaf.name for leaf in self.graph.leaves}
        self.layouts: dict[Layout, int] = {}

    def facts(self, hazards: Sequence[Hazard]) -> Facts:
        gap, settings = self.partition.gap, self.settings
        moved = [x for x in map(self.redistribution, self.ledger.shifts) if x["collectives"]]
        moved.sort(key=lambda x: -x["seconds"])
        operators = self.operators(moved)
        computing, moving = sum(self.ledger.seconds.values()), sum(x["seconds"] for x in moved)
        searched = {"mode": settings.search_mode, "gap": gap}
        document = {
            "format": FORMAT,
            "version": VERSION,
            "devices": settings.devices,
            "mode": settings.mode,
            "rules": settings.rules,
            "cluster": dataclasses.asdict(settings.cluster),
            "search": None if gap is None else searched,
            "totals": {
                "seconds": computing + moving,
                "compute_seconds": computing,
                "communication_seconds": moving,
                "collectives": sum(len(x["collectives"]) for x in moved),
                "bytes": sum(x["bytes"] for x in moved),
                "least_bytes": sum(x["least_bytes"] for x in moved),
                "memory": self.ledger.peak.bytes,
                "memory_limit": settings.memory_limit,
            },
            "hazards": [dataclasses.asdict(hazard) for hazard in hazards],
            "redistributions": moved,
            "operators": operators,
            "layouts": [self.described(layout) for layout in self.layouts],
            "memory": self.memory(),
            "traffic": traffic(self.ledger.shifts, settings.devices),
        }
        return Facts(document, list(self.layouts))

    def number(self, layout: Layout) -> int:
        return self.layouts.setdefault(layout, len(self.layouts))

    def described(self, layout: Layout) -> Document:
        first, last = layout.ranks[0], layout.ranks[-1]
        where = f" on {first}-{last}" if len(layout.ranks) < self.settings.devices else ""
        return {
            "text": notation(layout) + where,
            "first_rank": first,
            "last_rank": last,
            "dims": [[list(axis) for axis in axes] for axes in layout.dims],
            "partial": [list(axis) for axis in layout.partial],
            "copies": layout.copies,
        }

    def name(self, tensor: Value) -> str:
        node = tensor.node
        if node is None:
            return self.leaves[tensor]
        if node.phase == "backward" and tensor.like:
            return f"gradient of {self.name(tensor.like)}"
        index = node.outputs.index(tensor)
        return f"{node.name}:{index}" if index else node.name

    def redistribution(self, shift: Shift) -> Document:
        node, role, tensor, source, target, moves = shift
        shape, itemsize = tensor.shape, tensor.dtype.itemsize
        collectives: list[Document] = [
            {
                "kind": move.kind,
                "group_size": None if move.kind in EXCHANGES else ways(move.axes),
                "bytes": size * itemsize,
                "seconds": cost.move_seconds(move, shape, itemsize, self.settings.cluster),
            }
            for move in moves
            if (size := move.elements(shape))
        ]
        if not collectives:
            return {"collectives": []}
        owner = node.owner if node else ""
        return {
            "operator": owner,
            "phase": node.phase if node else "forward",
            "role": role,
            "tensor": f"inside {owner}" if isinstance(tensor, Slot) else self.name(tensor),
            "shape": list(shape),
            "dtype": tensor.dtype.name,
            "source": self.number(source),
            "target": self.number(target),
            "collectives": collectives,
            "seconds": sum(x["seconds"] for x in collectives),
            "bytes": sum(x["bytes"] for x in collectives),
            "least_bytes": lower_bound(shape, source, target) * itemsize,
        }

    def operand(self, value: Value, layout: Layout) -> Document:
        return {
            "name": self.name(value),
            "producer": value.node.owner if value.node else None,
            "dtype": value.dtype.name,
            "shape": list(value.shape),
            "local_shape": list(cost.local_shape(value.shape, layout)),
            "layout": self.number(layout),
            "bytes": cost.shard_bytes(value, layout),
        }

    def operator(self, node: Node) -> Document:
        placement, strategy = self.partition.placements[node], self.partition.chosen.get(node)
        if strategy is None:
            origin = "follows"
        elif node in self.partition.given:
            origin = "given"
        else:
            origin = "default" if self.partition.gap is None else "searched"
        path, line = node.site or ("<frozen", 0)
        return {
            "name": node.owner,
            "type": node.kind,
            "phase": node.phase,
            "source": None if path.startswith("<frozen") else f"{os.path.basename(path)}:{line}",
            "strategy": strategy and [list(counts) for counts in strategy],
            "origin": origin,
            "inputs": list(map(self.operand, node.inputs, placement.inputs)),
            "outputs": list(map(self.operand, node.outputs, placement.outputs)),
            "compute_seconds": 0.0,
            "communication_seconds": 0.0,
            "bytes": 0,
            "memory": 0,
            "redistributions": [],
        }

    def operators(self, moved: list[Document]) -> list[Document]:
        """Each operator, with the figures of its backward nodes added to its own."""
        found: dict[str, Document] = {}
        totals = {rank: rows.sum(0) for rank, rows in self.ledger.memory.items()}
        for time, node in enumerate(self.graph.nodes):
            if node.owner not in found:
                found[node.owner] = self.operator(node)
            entry, ranks = found[node.owner], self.partition.placements[node].ranks
            entry["compute_seconds"] += self.ledger.seconds[node]
            held = [int(total[time]) for rank, total in totals.items() if rank in ranks]
            entry["memory"] = max(entry["memory"], *held)
        for index, item in enumerate(moved):
            if entry := found.get(item["operator"], {}):
                entry["redistributions"].append(index)
                entry["communication_seconds"] += item["seconds"]
                entry["bytes"] += item["bytes"]
        return list(found.values())

    def memory(self) -> Document:
        rank, nodes = self.ledger.peak.rank, self.graph.nodes
        rows = self.ledger.memory.get(rank, [[0]] * len(CATEGORIES))
        return {
            "rank": rank,
            "nodes": [*[node.name for node in nodes], "results"],
            "phases": [*[node.phase for node in nodes], nodes[-1].phase if nodes else "forward"],
            "bytes": {name: list(map(int, row)) for name, row in zip(CATEGORIES, rows)},
        }
