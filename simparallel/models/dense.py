"""A stack of dense layers of any size: no weight is drawn until a run needs it."""

from __future__ import annotations

from typing import Any

from simparallel.frontend import nn, ops
from simparallel.tracing.tensor import Tensor


class _Block(nn.Cell):
    def __init__(self, width: int, hidden: int, ways: tuple[int, int] | None) -> None:
        super().__init__()
        self.up, self.relu, self.down = nn.Dense(width, hidden), ops.ReLU(), nn.Dense(hidden, width)
        if ways:
            data, tensor = ways
            self.up.matmul.shard(((data, 1), (tensor, 1)))
            self.up.bias_add.shard(((data, tensor), (tensor,)))
            self.relu.shard(((data, tensor),))
            self.down.matmul.shard(((data, tensor), (1, tensor)))
            self.down.bias_add.shard(((data, 1), (1,)))

    def construct(self, x: Tensor) -> Any:
        return self.down(self.relu(self.up(x)))


class DenseStack(nn.SequentialCell):
    """`blocks` pairs of dense layers, from `width` features to `hidden` and back.

    `ways=(data, tensor)` splits the batch, and each pair's weights by columns and then by rows.
    With None the operators have no strategies.
    """

    def __init__(
        self, blocks: int, width: int, hidden: int, *, ways: tuple[int, int] | None = None
    ) -> None:
        super().__init__([_Block(width, hidden, ways) for _ in range(blocks)])
