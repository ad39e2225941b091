"""Layers that look rows up in a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from simparallel.arguments import one_of, require_positive
from simparallel.dtypes import FLOAT32
from simparallel.errors import Unsupported
from simparallel.frontend import context, ops
from simparallel.frontend.cell import Cell
from simparallel.frontend.initializer import initializer
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor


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


class EmbeddingLookup(Cell):
    """Rows of `.embedding_table`, split over all ranks as `slice_mode` says.

    Construct it after setting the context. `target` and `sparse` choose between `.embeddinglookup`
    and `.gatherv2`, and change no result. A row longer than `max_norm` is scaled down to it.
    """

    BATCH_SLICE, FIELD_SLICE = "batch_slice", "field_slice"
    TABLE_ROW_SLICE, TABLE_COLUMN_SLICE = "table_row_slice", "table_column_slice"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = "batch_slice",
        manual_shapes: tuple[int, ...] | None = None,
        max_norm: float | None = None,
        sparse: bool = True,
        vocab_cache_size: int = 0,
    ) -> None:
        super().__init__()
        require_positive(vocab_size=vocab_size, embedding_size=embedding_size)
        one_of("target", target, ("CPU", "DEVICE"))
        if vocab_cache_size:
            raise Unsupported("vocab_cache_size is not supported.")
        if max_norm is not None and not max_norm > 0:
            raise ValueError(f"max_norm must be positive, not {max_norm}.")
        settings = context._settings()
        self._ways = ways = settings.stage_devices if settings.partitions else 0
        strategies = {
            self.BATCH_SLICE: ((1, 1), (ways, 1)),
            self.FIELD_SLICE: ((ways, 1), (1, ways)),
            self.TABLE_ROW_SLICE: ((ways, 1), (1, 1)),
            self.TABLE_COLUMN_SLICE: ((1, ways), (1, 1)),
        }
        one_of("slice_mode", slice_mode, tuple(strategies))
        self.vocab_size, self.embedding_size, self.max_norm = vocab_size, embedding_size, max_norm
        self.target, self.slice_mode = target, slice_mode
        self.embedding_table = Parameter(initializer(param_init, (vocab_size, embedding_size)))
        self.gatherv2 = ops.SparseGatherV2() if sparse else ops.Gather()
        self.embeddinglookup = ops.EmbeddingLookup().add_prim_attr("primitive_target", "CPU")
        for lookup in (self.gatherv2, self.embeddinglookup) if ways else ():
            lookup.shard(strategies[slice_mode])
            if slice_mode == self.FIELD_SLICE:
                if not manual_shapes:
                    raise ValueError("field_slice needs manual_shapes: each rank's number of rows.")
                lookup.add_prim_attr("manual_split", manual_shapes)

    def construct(self, indices: Tensor) -> Any:
        return self._rows(indices)

    def _rows(self, indices: Tensor) -> Any:
        lookup = self.embeddinglookup if self.target == "CPU" else self.gatherv2
        rows = lookup(self.embedding_table, indices, 0)
        if self.max_norm is None:
            return rows
        squares = ops.Maximum()(ops.ReduceSum(True)(rows * rows, -1), self.max_norm**2)
        return rows * (ops.Rsqrt()(squares) * self.max_norm)


class MultiFieldEmbeddingLookup(EmbeddingLookup):
    """Weighs looked-up rows, and merges each sample's by field: their "SUM", "MEAN" or "MAX".

    It takes indices, weights and field numbers, all (batch, length), and returns (batch,
    field_size, embedding_size). A weight of 0 is padding, and an empty field gives zeros.
    """

    OPERATOR_SUM, OPERATOR_MEAN, OPERATOR_MAX = "SUM", "MEAN", "MAX"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        field_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = "batch_slice",
        feature_num_list: Any = None,
        max_norm: float | None = None,
        sparse: bool = True,
        operator: str = "SUM",
    ) -> None:
        require_positive(field_size=field_size)
        one_of("operator", operator, ("SUM", "MEAN", "MAX"))
        one_of("slice_mode", slice_mode, ("batch_slice", "table_row_slice", "table_column_slice"))
        super().__init__(
            vocab_size, embedding_size, param_init, target, slice_mode, None, max_norm, sparse
        )
        self.field_size, self.operator = field_size, operator

    def _split(self, primitive: Any, *operands: str) -> Any:
        """Shard a primitive on the batch (b) or on the columns (e) of operands such as "bse"."""
        letter = "e" if self.slice_mode == self.TABLE_COLUMN_SLICE else "b"
        strategy = tuple(tuple(self._ways if d == letter else 1 for d in x) for x in operands)
        return primitive.shard(strategy if self._ways else None)

    def construct(self, indices: Tensor, values: Tensor, field_ids: Tensor) -> Any:  # type: ignore[override]
        if not (indices.ndim == 2 and indices.shape == values.shape == field_ids.shape):
            shapes = indices.shape, values.shape, field_ids.shape
            raise ValueError(f"The three inputs need one shape, (batch, length), not {shapes}.")
        split, (batch, length) = self._split, indices.shape
        weights = values.reshape(batch, length, 1)
        rows = split(ops.Mul(), "bse", "bs1")(self._rows(indices), weights)
        on, off = Tensor(1, values.dtype), Tensor(0, values.dtype)
        member = split(ops.OneHot(), "bsf", "", "")(field_ids, self.field_size, on, off)
        member = split(ops.Transpose(), "bsf")(member, (0, 2, 1))
        sizes = split(ops.BatchMatMul(), "bfs", "bs1")(member, split(ops.Abs(), "bs1")(weights))
        if self.operator == "MAX":
            return self._maxima(rows, member, values, sizes)
        sums = split(ops.BatchMatMul(), "bfs", "bse")(member, rows)
        return sums if self.operator == "SUM" else split(ops.DivNoNan(), "bfe", "bf1")(sums, sizes)

    def _maxima(self, rows: Tensor, member: Tensor, values: Tensor, sizes: Tensor) -> Any:
        split, (batch, fields, length) = self._split, member.shape
        weights = split(ops.Mul(), "bfs", "b1s")(member, values.reshape(batch, 1, length))
        absent = split(ops.Equal(), "bfs", "")(weights, 0).astype(rows.dtype)
        penalty = split(ops.Mul(), "bfs", "")(absent, float(np.finfo(rows.dtype).min) / 2)
        candidates = split(ops.Add(), "b1se", "bfs1")(
            rows.reshape(batch, 1, length, -1), penalty.reshape(batch, fields, length, 1)
        )
        occupied = split(ops.NotEqual(), "bf1", "")(sizes, 0).astype(rows.dtype)
        maxima = split(ops.ReduceMax(), "bfse")(candidates, 2)
        return split(ops.Mul(), "bfe", "bf1")(maxima, occupied)
