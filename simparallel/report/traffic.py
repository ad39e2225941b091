"""Who sends how many bytes to whom in one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simparallel.host.types import Shape
from simparallel.layout import Move
from simparallel.layout.layout import Groups
from simparallel.layout.redistribute import EXCHANGES
from simparallel.layout.routes import flows
from simparallel.planner.ledger import Shift

# With more ranks than this, consecutive ones share a cell.
CELLS = 64


def traffic(shifts: Iterable[Shift], devices: int) -> dict[str, Any]:
    """`bytes[sender][receiver]`. A collective's bytes are spread evenly over its groups' pairs."""
    width = -(-devices // CELLS)
    side = -(-devices // width)
    total = np.zeros((side, side))
    # Most moves of a deep network repeat, so each kind is drawn once.
    exchanges: Counter[tuple[Move, Shape]] = Counter()
    collectives: Counter[tuple[Any, ...]] = Counter()
    for shift in shifts:
        shape, itemsize = shift.tensor.shape, shift.tensor.dtype.itemsize
        for move in shift.moves:
            if move.kind in EXCHANGES:
                exchanges[move, shape] += itemsize
            elif move.kind != "slice":
                key = move.source.with_dims(()), move.axes, move.kind == "broadcast"
                collectives[key] += move.elements(shape) * itemsize
    for (move, shape), itemsize in exchanges.items():
        for senders, receivers, sizes in flows(shape, move.source, move.target):
            cells = (senders // width * side + receivers // width).ravel()
            sent = (sizes * (senders != receivers)).ravel() * itemsize
            total += np.bincount(cells, sent, side * side).reshape(side, side)
    for (layout, axes, from_first), size in collectives.items():
        pairs = _pairs(layout.groups(axes), from_first, width, side)
        total += pairs * (size / max(pairs.sum(), 1))
    return {"ranks_per_cell": width, "bytes": [list(map(round, row)) for row in total.tolist()]}


def _pairs(groups: Groups, from_first: bool, width: int, side: int) -> NDArray[np.float64]:
    """For each two cells, how many ordered pairs of distinct ranks share a group."""
    cells = np.array(groups) // width
    receivers, senders = np.zeros((2, len(groups), side))
    rows = np.arange(len(groups))[:, None]
    np.add.at(receivers, (rows, cells), 1)
    np.add.at(senders, (rows, cells[:, :1] if from_first else cells), 1)
    return senders.T @ receivers - np.diag(senders.sum(0))
