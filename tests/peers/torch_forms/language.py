"""PyTorch forms of the operators of language models."""

import torch
from torch.nn import functional as F


def rms_norm(op, x, gamma):
    squares = x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True)
    return F.rms_norm(x, gamma.shape, gamma, op.epsilon), (squares + op.epsilon).rsqrt()


def swiglu(op, x):
    gate, value = x.chunk(2, op.dim)
    return F.silu(gate) * value


def rotary(op, x, cos, sin):
    if op.mode:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return x * cos + turned * sin


def attention(op, query, key, value, mask=None):
    """A query that sees no key takes the mean of the values."""
    layout = op.input_layout
    width = query.shape[-1] // (1 if "D" in layout else op.head_num)
    order = [layout.replace("H", "ND").index(letter) for letter in "BNSD"]
    q, k, v = (
        (x if "D" in layout else x.unflatten(-1, (-1, width))).permute(order)
        for x in (query, key, value)
    )
    k, v = (x.repeat_interleave(op.head_num // x.shape[1], 1) for x in (k, v))
    rows, columns = q.shape[2], k.shape[2]
    seen = torch.ones(rows, columns, dtype=torch.bool) if mask is None else ~mask
    if op.causal:
        seen = seen.tril(columns - rows if op.sparse_mode == 3 else 0)
    blind = ~seen.any(-1, keepdim=True)
    found = F.scaled_dot_product_attention(q, k, v, seen | blind, scale=op.scale_value)
    found = torch.where(blind, v.mean(2, keepdim=True), found)
    return found.permute([order.index(dim) for dim in range(4)]).reshape(query.shape)


FORMS = {
    "FlashAttentionScore": attention,
    "RmsNorm": rms_norm,
    "RotaryPositionEmbedding": rotary,
    "SiLU": lambda op, x: F.silu(x),
    "Swiglu": swiglu,
    "Tril": lambda op, x: x.tril(op.diagonal),
    "Triu": lambda op, x: x.triu(op.diagonal),
}
