"""DTensor has rules for CUDA's kernels of attention, and none for the CPU's."""

from __future__ import annotations

from typing import Any

from torch import Size
from torch.distributed.tensor import DTensor
from torch.nn.functional import scaled_dot_product_attention


def is_local(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether DTensors are all split alike, by batch or by heads, with no mask to split."""
    if len(args) != 3 or kwargs.get("attn_mask") is not None:
        return False
    if not all(isinstance(x, DTensor) and x.placements == args[0].placements for x in args):
        return False
    return all(x.is_replicate() or x.is_shard(0) or x.is_shard(1) for x in args[0].placements)


def attention_on_shards(query: DTensor, key: DTensor, value: DTensor, **options: Any) -> DTensor:
    own = scaled_dot_product_attention(*[x.to_local() for x in (query, key, value)], **options)
    shape = Size((*query.shape[:-1], value.shape[-1]))
    stride = own.new_empty(shape, device="meta").stride()
    return DTensor.from_local(
        own.contiguous(), query.device_mesh, query.placements, shape=shape, stride=stride
    )
