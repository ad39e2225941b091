"""FlashAttentionScore as MindSpore calls it, and dropout's mask packed into bits for it."""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import Any

import numpy as np

from simparallel.dtypes import BOOL
from simparallel.errors import Unsupported
from simparallel.frontend import sharding
from simparallel.frontend.primitive import Primitive
from simparallel.frontend.primitives import arrays
from simparallel.operators import attention, reduce
from simparallel.tracing.tensor import Tensor, apply, is_traced
from simparallel.tracing.tracer import Tracer
from simparallel.tracing.values import value_of

__all__ = ["FlashAttentionScore", "Reshape"]

OPTIONAL_INPUTS = (
    *("real_shift", "drop_mask", "padding_mask", "attn_mask"),
    *("prefix", "actual_seq_qlen", "actual_seq_kvlen"),
)
_TAKEN = ("query", "key", "value", "real_shift", "drop_mask", "attn_mask")
# The first of eight booleans is a byte's lowest bit.
_BITS = np.array([1 << bit for bit in range(8)], np.uint8)


class FlashAttentionScore(Primitive):
    """Gives four results, of which the last is the attention. The kernel's statistics are None."""

    _operator = attention.FlashAttentionScore

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip((*_TAKEN[:3], *OPTIONAL_INPUTS), args), **kwargs)
        for name in named.keys() - _TAKEN:
            if named[name] is not None:
                raise Unsupported(f"FlashAttentionScore's {name} is not supported.")
        given = {name: named[name] for name in _TAKEN if named.get(name) is not None}
        op: Any = dataclasses.replace(self._op, shifted="real_shift" in given)  # type: ignore[call-arg]
        if (op.keep_prob < 1) != ("drop_mask" in given):
            raise ValueError("FlashAttentionScore takes a drop_mask just if keep_prob is below 1.")
        if "drop_mask" in given and given["drop_mask"].dtype != BOOL:
            given["drop_mask"] = _unpacked(tracer, given["drop_mask"])
        primitive, (inputs, outputs) = self, self.strategies()
        if "attn_mask" in given and not op.takes_mask:  # it only stands for a triangle
            if inputs and len(inputs) == len(given):
                primitive = copy.copy(self).shard(inputs[:-1], outputs)
            del given["attn_mask"]
        return None, None, None, primitive._apply(tracer, op, tuple(given.values()))


def _unpacked(tracer: Tracer, bits: Tensor) -> Any:
    with sharding.following(tracer):
        return ((bits.reshape(*bits.shape, 1) & Tensor(_BITS)) != 0).reshape(*bits.shape[:-1], -1)


class Reshape(arrays.Reshape):
    """Called with (x, shape). In an eighth of its size, DropoutGenMask's result becomes bits."""

    def _apply(self, tracer: Tracer, op: Any, args: tuple[Any, ...]) -> Any:
        (x,) = args
        maker = value_of(x).node if is_traced(x) else None
        if not (maker and maker.kind == "DropoutGenMask" and math.prod(op.shape) * 8 == x.size):
            return super()._apply(tracer, op, args)
        with sharding.following(tracer):
            bits = x.reshape(*op.shape, 8).astype(_BITS.dtype) * Tensor(_BITS)
            return apply(reduce.ReduceSum(axis=-1), bits)
