"""FlashAttentionScore as MindSpore calls it."""

from __future__ import annotations

import copy
from typing import Any

from simparallel.errors import Unsupported
from simparallel.frontend.primitive import Primitive
from simparallel.operators import attention
from simparallel.tracing.tracer import Tracer

__all__ = ["FlashAttentionScore"]

OPTIONAL_INPUTS = (
    *("real_shift", "drop_mask", "padding_mask", "attn_mask"),
    *("prefix", "actual_seq_qlen", "actual_seq_kvlen"),
)


class FlashAttentionScore(Primitive):
    """Gives four results, of which the last is the attention. The kernel's statistics are None."""

    _operator = attention.FlashAttentionScore

    def _trace(self, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("query", "key", "value", *OPTIONAL_INPUTS), args), **kwargs)
        tensors = [given.pop(name) for name in ("query", "key", "value")]
        mask, primitive = given.pop("attn_mask", None), self
        for name, item in given.items():
            if item is not None:
                raise Unsupported(f"FlashAttentionScore's {name} is not supported.")
        if mask is not None and not self.causal_mode:
            tensors.append(mask)
        elif mask is not None and self.in_strategy:  # it only stands for the triangle
            primitive = copy.copy(self)
            primitive.shard(self._layouts.get("in_layout", self.in_strategy)[:3])
        return None, None, None, primitive._apply(tracer, self._op, tuple(tensors))

    @property
    def causal_mode(self) -> bool:
        return isinstance(self._op, attention.FlashAttentionScore) and self._op.causal
