"""A Llama-style decoder with experts: data, tensor, sequence, expert and pipeline parallelism."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from simparallel.arguments import require_positive
from simparallel.dtypes import FLOAT32, INT32
from simparallel.frontend import nn, ops
from simparallel.frontend.initializer import Normal, initializer
from simparallel.frontend.nn.wrap import sum_over_micro_batches
from simparallel.frontend.primitive import primitive_for
from simparallel.models.decoder import assign_stages, require_batches, require_divisor
from simparallel.operators.routing import FromSlots, ToSlots
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor

_ROTARY_BASE = 10000.0
_CAUSAL = 2


class _Design(NamedTuple):
    """What every layer needs to know. Activations are (tokens, width) matrices."""

    context: int
    width: int
    heads: int
    key_heads: int
    experts: int
    chosen: int
    data: int
    tensor: int
    sequence: bool

    @property
    def stream(self) -> tuple[int, int]:
        """The split of the residual stream."""
        return self.data * (self.tensor if self.sequence else 1), 1

    def by_rows(self, primitive: Any, *ndims: int) -> Any:
        """A primitive whose inputs, of so many dimensions, are split over the data ranks."""
        return primitive.shard(tuple([(self.data, *[1] * ndim)[:ndim] for ndim in ndims]))


def _weights(*shape: int) -> Parameter:
    return Parameter(initializer(Normal(0.02), shape))


class _Norm(nn.Cell):
    def __init__(self, design: _Design) -> None:
        super().__init__()
        self.gamma = Parameter(initializer("ones", (design.width,)))
        self.norm = ops.RmsNorm().shard((design.stream, (1,)))

    def construct(self, x: Tensor) -> Any:
        return self.norm(x, self.gamma)[0]


class _Attention(nn.Cell):
    """Causal attention with rotary positions. A rank has some key heads, and their queries."""

    def __init__(self, design: _Design) -> None:
        super().__init__()
        data, tensor, width = design.data, design.tensor, design.width
        self.context, self.size = design.context, width // design.heads
        self.query, self.output = _weights(width, width), _weights(width, width)
        self.key = _weights(width, design.key_heads * self.size)
        self.value = _weights(width, design.key_heads * self.size)
        rates = _ROTARY_BASE ** -(np.arange(0, self.size, 2) / self.size)
        angles = np.tile(np.outer(np.arange(design.context), rates), 2)[None, :, None]
        self.cos, self.sin = Tensor(np.cos(angles), FLOAT32), Tensor(np.sin(angles), FLOAT32)
        heads, table = (data, 1, tensor, 1), (1, 1, 1, 1)
        self.columns = ops.MatMul().shard(((data, 1), (1, tensor)))
        self.rotate = ops.RotaryPositionEmbedding().shard((heads, table, table))
        self.attend = ops.FlashAttentionScore(
            design.heads, scale_value=self.size**-0.5, input_layout="BSND", sparse_mode=_CAUSAL
        ).shard((heads, heads, heads))
        self.rows = ops.MatMul().shard(((data, tensor), (tensor, 1)), (design.stream,))

    def construct(self, x: Tensor) -> Any:
        query, key, value = (
            self.columns(x, weight).reshape(len(x) // self.context, self.context, -1, self.size)
            for weight in (self.query, self.key, self.value)
        )
        query, key = (self.rotate(item, self.cos, self.sin) for item in (query, key))
        return self.rows(self.attend(query, key, value).reshape(x.shape), self.output)


class _Router(nn.Cell):
    """Gives each token a row with each of its experts, among those that its data rank sends.

    An expert has as many rows as any rank has tokens for it, so none is dropped. Those numbers
    decide shapes, so a step that routes otherwise is traced again.
    """

    def __init__(self, design: _Design) -> None:
        super().__init__()
        self.design, by_rows = design, design.by_rows
        self.weight = _weights(design.width, design.experts)
        self.scores = ops.MatMul().shard(((design.data, 1), (1, 1)))
        self.top, self.softmax = by_rows(ops.TopK(), 2), by_rows(ops.Softmax(), 2)
        self.experts, self.rows = by_rows(ops.OneHot(), 3, 0, 0), by_rows(ops.OneHot(), 4, 0, 0)
        self.sum, self.count = by_rows(ops.ReduceSum(), 3), by_rows(ops.CumSum(), 3)
        self.most, self.each = by_rows(ops.ReduceMax(), 2), ops.Unstack().shard(((1,),))
        self.shift = ops.Add().shard(((design.data, 1, 1), (1,)))
        self.mul, self.previous = by_rows(ops.Mul(), 3, 3), by_rows(ops.Sub(), 3, 0)
        self.weigh, self.merge = by_rows(ops.Mul(), 4, 4), by_rows(ops.ReduceSum(), 4)

    def construct(self, x: Tensor) -> Any:
        """Each expert's count of rows, and (data rank, token, row) marked with 1 and with gates."""
        design, levels = self.design, (Tensor(1, x.dtype), Tensor(0, x.dtype))
        shape = design.data, len(x) // design.data, design.experts
        best, indices = self.top(self.scores(x, self.weight), design.chosen)
        hot = self.experts(indices, design.experts, *levels)
        gates = self.sum(self.mul(hot, self.softmax(best).reshape(*best.shape, 1)), 1)
        chosen = self.sum(hot, 1).reshape(shape)
        counts = [max(int(count), 1) for count in self.each(self.most(self.sum(chosen, 1), 0))]
        starts = Tensor(np.cumsum([0, *counts[:-1]]), x.dtype)
        numbers = self.mul(self.shift(self.count(chosen, 1), starts), chosen)  # from 1, or 0
        rows = self.rows(self.previous(numbers, 1).astype(INT32), sum(counts), *levels)
        return (
            counts,
            self.merge(rows, 2),
            self.merge(self.weigh(rows, gates.reshape(*shape, 1)), 2),
        )


class _Experts(nn.Cell):
    """SwiGLU experts, shared out among the data ranks and reached by an uneven all-to-all."""

    def __init__(self, design: _Design) -> None:
        super().__init__()
        data, tensor, width, by_rows = design.data, design.tensor, design.width, design.by_rows
        self.router, self.by_rows = _Router(design), by_rows
        self.up = _weights(design.experts, width, 4 * width)
        self.down = _weights(design.experts, 2 * width, width)
        self.dispatch = by_rows(ops.BatchMatMul(transpose_a=True), 3, 3)
        self.widen = ops.BatchMatMul().shard(((data, 1, 1), (data, 1, tensor)))
        self.gate = ops.Swiglu().shard(((data, 1, tensor, 1),))
        self.narrow = ops.BatchMatMul().shard(((data, 1, tensor), (data, tensor, 1)))
        self.combine = by_rows(ops.BatchMatMul(), 3, 3)

    def construct(self, x: Tensor) -> Any:
        counts, marks, gates = self.router(x)
        there, back = (
            self.by_rows(primitive_for(kind)(counts), 4) for kind in (ToSlots, FromSlots)
        )
        arrived = there(self.dispatch(marks, x.reshape(*marks.shape[:2], -1)))
        wide = self.widen(arrived.reshape(len(counts), -1, x.shape[1]), self.up)
        hidden = self.gate(wide.reshape(*wide.shape[:2], -1, 2))
        done = self.narrow(hidden.reshape(hidden.shape[:3]), self.down)
        return self.combine(gates, back(done.reshape(arrived.shape))).reshape(x.shape)


class _Block(nn.Cell):
    def __init__(self, design: _Design) -> None:
        super().__init__()
        self.norm1, self.attention = _Norm(design), _Attention(design)
        self.norm2, self.experts = _Norm(design), _Experts(design)
        self.add = ops.Add().shard((design.stream, design.stream))

    def construct(self, x: Tensor) -> Any:
        x = self.add(x, self.attention(self.norm1(x)))
        return self.add(x, self.experts(self.norm2(x)))


class _Embedding(nn.Cell):
    def __init__(self, design: _Design, vocabulary: int) -> None:
        super().__init__()
        self.words = _weights(vocabulary, design.width)
        self.gather = ops.Gather().shard(((design.tensor, 1), (design.data, 1)))

    def construct(self, tokens: Tensor) -> Any:
        return self.gather(self.words, tokens, 0).reshape(tokens.size, -1)


class _Head(nn.Cell):
    def __init__(self, design: _Design, vocabulary: int) -> None:
        super().__init__()
        self.norm, self.weight = _Norm(design), _weights(design.width, vocabulary)
        self.matmul = ops.MatMul().shard(((design.data, 1), (1, design.tensor)))
        self.loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="sum")

    def construct(self, x: Tensor, targets: Tensor) -> Any:
        return self.loss(self.matmul(self.norm(x), self.weight), targets.reshape(-1))


class Llama(nn.Cell):
    """A decoder like Llama's, whose tokens each go to `chosen` of its `experts`.

    It takes tokens and their targets, both (batch, context), and returns the mean cross-entropy.
    `data`, `tensor`, `pipeline` and `sequence_parallel` are as in GPT; the `data` ranks also share
    out the experts. Pass its `options` to the public calls.
    """

    def __init__(
        self,
        vocabulary: int = 256,
        context: int = 32,
        layers: int = 4,
        width: int = 64,
        heads: int = 4,
        *,
        key_heads: int = 2,
        experts: int = 4,
        chosen: int = 2,
        data: int = 1,
        tensor: int = 1,
        pipeline: int = 1,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        require_positive(vocabulary=vocabulary, context=context, layers=layers, width=width)
        require_positive(heads=heads, key_heads=key_heads, experts=experts, chosen=chosen)
        require_positive(data=data, tensor=tensor, pipeline=pipeline)
        require_divisor(twice_heads=2 * heads, width=width)
        require_divisor(key_heads=key_heads, heads=heads)
        require_divisor(tensor=tensor, key_heads=key_heads)
        require_divisor(data=data, experts=experts)
        sizes = context, width, heads, key_heads, experts, chosen
        self._design = design = _Design(*sizes, data, tensor, sequence_parallel)
        self._stages = pipeline
        self.embedding = _Embedding(design, vocabulary)
        self.blocks = nn.SequentialCell([_Block(design) for _ in range(layers)])
        self.head = _Head(design, vocabulary)
        assign_stages(self.embedding, self.blocks, self.head, pipeline)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that put it on its ranks: `sp.check(net, x, y, **net.options)`."""
        return {
            "devices": self._design.data * self._design.tensor * self._stages,
            "rules": "mindspore2",
            "pipeline_stages": self._stages,
            "dataset_strategy": "full_batch",
            "enable_alltoall": True,
        }

    def construct(self, tokens: Tensor, targets: Tensor) -> Any:
        require_batches(self._design.context, tokens, targets)

        def forward(x: Tensor, y: Tensor) -> Any:
            return self.head(self.blocks(self.embedding(x)), y) / tokens.size

        return sum_over_micro_batches(forward, self._stages, (tokens, targets))
