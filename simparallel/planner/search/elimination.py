"""The exact minimum of a sum of tables, by eliminating one choice after another."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np

from simparallel.planner.search.sums import Sum, Table
from simparallel.planner.search.varying import MAX_CELLS, joint, spread


def eliminate(objective: Sum, sizes: Sequence[int]) -> tuple[list[int], float] | None:
    """The best choice and its value; None if the graph is too tangled. Low numbers win ties."""
    order = _order(list(objective.tables), sizes)
    if order is None:
        return None
    turn = {choice: position for position, choice in enumerate(order)}
    buckets: list[list[Table]] = [[] for _ in range(len(order) + 1)]

    def file(table: Table) -> None:
        buckets[min(map(turn.__getitem__, table.scope), default=len(order))].append(table)

    for item in objective.tables.items():
        file(Table(*item))
    replies = {}
    for choice, bucket in zip(order, buckets):
        if bucket:
            scope, shape = joint(bucket)
            total = np.zeros(shape)
            while bucket:
                total += spread(*bucket.pop(), scope)
            axis = scope.index(choice)
            rest = scope[:axis] + scope[axis + 1 :]
            replies[choice] = Table(rest, np.asarray(total.argmin(axis), np.int32))
            file(Table(rest, np.asarray(total.min(axis))))
    best = [0] * len(sizes)
    for choice, reply in reversed(replies.items()):
        best[choice] = int(reply.at(best))
    return best, float(sum(table.array for table in buckets[-1]))


def _order(scopes: list[tuple[int, ...]], sizes: Sequence[int]) -> list[int] | None:
    """Always eliminate the choice that makes the smallest table."""
    near: dict[int, set[int]] = {}
    for scope in scopes:
        for choice in scope:
            near.setdefault(choice, set()).update(scope)

    def cells(choice: int) -> int:
        return math.prod([sizes[other] for other in near[choice]])

    queue, order = sorted((cells(choice), choice) for choice in near), []
    while queue:
        size, choice = heapq.heappop(queue)
        if choice not in near or size != cells(choice):
            continue
        if size > MAX_CELLS:
            return None
        order.append(choice)
        others = near.pop(choice) - {choice}
        for other in others:
            near[other] = near[other] - {choice} | others
            heapq.heappush(queue, (cells(other), other))
    return order
