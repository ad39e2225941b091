"""Layers that look rows up in a table."""

from __future__ import annotations

from typing import Any

from simparallel.frontend import ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.initializer import initializer
from simparallel.frontend.nn.layers import require_positive
from simparallel.frontend.parameter import Parameter
from simparallel.frontend.tensor import Tensor
from simparallel.graph.dtypes import FLOAT32


class Embedding(Cell):
    """The rows of `.embedding_table` that the indices name. The row `padding_idx` starts as zeros.

    The indices are flattened, and go to `.gather`, or to `.one_hot` and `.array_mul`.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        use_one_hot: bool = False,
        embedding_table: Any = "normal",
        dtype: Any = FLOAT32,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        require_positive(vocab_size=vocab_size, embedding_size=embedding_size)
        self.vocab_size, self.embedding_size = vocab_size, embedding_size
        self.use_one_hot, self.padding_idx = use_one_hot, padding_idx
        table = initializer(embedding_table, (vocab_size, embedding_size), dtype)
        if padding_idx is not None:
            if not 0 <= padding_idx < vocab_size:
                raise ValueError(
                    f"padding_idx must be from 0 to {vocab_size - 1}, not {padding_idx}."
                )
            rows = table.asnumpy()
            rows[padding_idx] = 0
            table = Tensor(rows)
        self.embedding_table = Parameter(table)
        self.gather, self.one_hot, self.array_mul = ops.Gather(), ops.OneHot(), ops.MatMul()

    def construct(self, ids: Tensor) -> Any:
        flat, table = ids.reshape(-1), self.embedding_table
        if self.use_one_hot:
            on, off = Tensor(1, table.dtype), Tensor(0, table.dtype)
            rows = self.array_mul(self.one_hot(flat, self.vocab_size, on, off), table)
        else:
            rows = self.gather(table, flat, 0)
        return rows.reshape((*ids.shape, self.embedding_size))
