"""A GPT language model with data, tensor, sequence and pipeline parallelism."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from simparallel.arguments import require_positive
from simparallel.dtypes import FLOAT32, computable
from simparallel.frontend import nn, ops
from simparallel.frontend.initializer import Normal, initializer
from simparallel.frontend.nn.dropout import Dropout
from simparallel.frontend.nn.schedules import number
from simparallel.frontend.nn.wrap import sum_over_micro_batches
from simparallel.models.decoder import assign_stages, require_batches, require_divisor
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor

# Added to the scores of later tokens. Its exponential is 0, and float16 can hold it.
_MASKED = -30000.0


class _Design(NamedTuple):
    """What every layer needs to know. Activations are (tokens, width) matrices."""

    context: int
    width: int
    heads: int
    keep: float
    dtype: Any
    data: int
    tensor: int
    sequence: bool

    @property
    def stream(self) -> tuple[int, int]:
        """The split of the residual stream."""
        return self.data * (self.tensor if self.sequence else 1), 1

    def weights(self, *shape: int) -> Tensor:
        return initializer(Normal(0.02), shape, self.dtype)

    def dense(self, inputs: int, outputs: int) -> nn.Dense:
        zeros = initializer("zeros", (outputs,), self.dtype)
        return nn.Dense(inputs, outputs, self.weights(outputs, inputs), zeros)

    def column_parallel(self, outputs: int) -> nn.Dense:
        """Each rank computes some of the output's columns."""
        layer = self.dense(self.width, outputs)
        layer.matmul.shard(((self.data, 1), (self.tensor, 1)))
        layer.bias_add.shard(((self.data, self.tensor), (self.tensor,)))
        return layer

    def row_parallel(self, inputs: int) -> nn.Dense:
        """Each rank computes one term of the output, from its columns of the input."""
        layer = self.dense(inputs, self.width)
        layer.matmul.shard(((self.data, self.tensor), (1, self.tensor)), (self.stream,))
        layer.bias_add.shard((self.stream, (1,)))
        return layer

    def norm(self) -> nn.LayerNorm:
        ones, zeros = (initializer(level, (self.width,), self.dtype) for level in (1, 0))
        layer = nn.LayerNorm((self.width,), gamma_init=ones, beta_init=zeros, epsilon=1e-5)
        layer.layer_norm.shard((self.stream, (1,), (1,)))
        return layer

    def dropout(self, split: tuple[int, ...]) -> Dropout:
        layer = Dropout(self.keep)
        layer.dropout.shard((split,))
        return layer


class _Embedding(nn.Cell):
    def __init__(self, design: _Design, vocabulary: int) -> None:
        super().__init__()
        self.words = Parameter(design.weights(vocabulary, design.width))
        self.positions = Parameter(design.weights(design.context, design.width))
        self.gather = ops.Gather().shard(((design.tensor, 1), (design.data, 1)))
        self.add = ops.Add().shard(((design.data, 1, 1), (1, 1)))
        self.dropout = design.dropout(design.stream)

    def construct(self, tokens: Tensor) -> Any:
        x = self.add(self.gather(self.words, tokens, 0), self.positions)
        return self.dropout(x.reshape(-1, x.shape[-1]))


class _Attention(nn.Cell):
    """Causal self-attention. Each rank of a tensor-parallel group has some of the heads."""

    def __init__(self, design: _Design) -> None:
        super().__init__()
        self.shape = -1, design.context, design.heads, design.width // design.heads
        self.query = design.column_parallel(design.width)
        self.key = design.column_parallel(design.width)
        self.value = design.column_parallel(design.width)
        self.output = design.row_parallel(design.width)
        self.mask = Tensor(np.triu(np.full((design.context,) * 2, _MASKED), 1), design.dtype)
        heads = (design.data, design.tensor, 1, 1)
        self.split = ops.Transpose().shard(((design.data, 1, design.tensor, 1),))
        self.scores = ops.BatchMatMul(transpose_b=True).shard((heads, heads))
        self.scale, self.hide = ops.Mul().shard((heads, ())), ops.Add().shard((heads, (1, 1)))
        self.softmax, self.dropout = ops.Softmax().shard((heads,)), design.dropout(heads)
        self.mix, self.join = (
            ops.BatchMatMul().shard((heads, heads)),
            ops.Transpose().shard((heads,)),
        )

    def construct(self, x: Tensor) -> Any:
        query, key, value = (
            self.split(layer(x).reshape(self.shape), (0, 2, 1, 3))
            for layer in (self.query, self.key, self.value)
        )
        scores = self.scale(self.scores(query, key), 1 / math.sqrt(self.shape[-1]))
        weights = self.dropout(self.softmax(self.hide(scores, self.mask.astype(scores.dtype))))
        return self.output(self.join(self.mix(weights, value), (0, 2, 1, 3)).reshape(x.shape))


class _Block(nn.Cell):
    def __init__(self, design: _Design) -> None:
        super().__init__()
        self.norm1, self.attention = design.norm(), _Attention(design)
        self.norm2, self.up = design.norm(), design.column_parallel(4 * design.width)
        self.gelu = ops.GeLU().shard(((design.data, design.tensor),))
        self.down = design.row_parallel(4 * design.width)
        self.dropout1, self.dropout2 = design.dropout(design.stream), design.dropout(design.stream)
        self.add = ops.Add().shard((design.stream, design.stream))

    def construct(self, x: Tensor) -> Any:
        x = self.add(x, self.dropout1(self.attention(self.norm1(x))))
        return self.add(x, self.dropout2(self.down(self.gelu(self.up(self.norm2(x))))))


class _Head(nn.Cell):
    """Logits from the embedding's table, and a loss for which they stay split by vocabulary."""

    def __init__(self, design: _Design) -> None:
        super().__init__()
        split, rows = (design.data, design.tensor), (design.data, 1)
        self.norm = design.norm()
        self.matmul = ops.MatMul(transpose_b=True).shard((rows, (design.tensor, 1)))
        self.max, self.sum = (
            ops.ReduceMax(True).shard((split,)),
            ops.ReduceSum(True).shard((split,)),
        )
        self.sub, self.exp = ops.Sub().shard((split, rows)), ops.Exp().shard((split,))
        self.log, self.one_hot = ops.Log().shard((rows,)), ops.OneHot().shard((split, (), ()))
        self.pick, self.total = ops.Mul().shard((split, split)), ops.ReduceSum().shard((split,))

    def construct(self, x: Tensor, words: Parameter, targets: Tensor | None, share: float) -> Any:
        logits = self.matmul(self.norm(x), words)
        if targets is None:
            return logits
        logits = logits.astype(computable(logits.dtype))
        shifted = self.sub(logits, self.max(ops.StopGradient()(logits), 1))
        logs = self.sub(shifted, self.log(self.sum(self.exp(shifted), 1)))
        on, off = (ops.Fill()(logits.dtype, (), level) for level in (-share, 0))
        return self.total(self.pick(logs, self.one_hot(targets.reshape(-1), len(words), on, off)))


class GPT(nn.Cell):
    """A decoder like GPT-2's, sharded as in Megatron-LM. Pass its `options` to the public calls.

    It takes tokens and their targets, both (batch, context), and returns the mean cross-entropy;
    a target outside the vocabulary adds no loss. Without targets it returns the logits.

    `data`, `tensor` and `pipeline` say how many ways the batch, the weights and the layers are
    split. With `sequence_parallel` the tensor-parallel ranks also split the tokens between the
    products. The batch is cut into `micro_batches`, by default one per stage.
    """

    def __init__(
        self,
        vocabulary: int = 256,
        context: int = 32,
        layers: int = 4,
        width: int = 64,
        heads: int = 4,
        *,
        dropout: float = 0.0,
        data: int = 1,
        tensor: int = 1,
        pipeline: int = 1,
        sequence_parallel: bool = False,
        micro_batches: int | None = None,
        dtype: Any = FLOAT32,
    ) -> None:
        super().__init__()
        self.micro_batches = pipeline if micro_batches is None else micro_batches
        require_positive(vocabulary=vocabulary, context=context, layers=layers, width=width)
        require_positive(heads=heads, data=data, tensor=tensor, pipeline=pipeline)
        require_positive(micro_batches=self.micro_batches)
        require_divisor(heads=heads, width=width)
        require_divisor(tensor=tensor, heads=heads)
        keep = 1 - number("dropout", dropout, below=1)
        design = _Design(context, width, heads, keep, dtype, data, tensor, sequence_parallel)
        self._design, self._stages = design, pipeline
        self.embedding = _Embedding(design, vocabulary)
        self.blocks = nn.SequentialCell([_Block(design) for _ in range(layers)])
        self.head = _Head(design)
        assign_stages(self.embedding, self.blocks, self.head, pipeline)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that put it on its ranks: `sp.check(net, x, y, **net.options)`."""
        devices = self._design.data * self._design.tensor * self._stages
        return {
            "devices": devices,
            "pipeline_stages": self._stages,
            "dataset_strategy": "full_batch",
        }

    def construct(self, tokens: Tensor, targets: Tensor | None = None) -> Any:
        require_batches(self._design.context, tokens, targets)

        def forward(x: Tensor, y: Tensor | None) -> Any:
            stream = self.blocks(self.embedding(x))
            return self.head(stream, self.embedding.words, y, 1 / tokens.size)

        if targets is None:
            return forward(tokens, None).reshape(*tokens.shape, -1)
        return sum_over_micro_batches(forward, self.micro_batches, (tokens, targets))
