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


def attention(op, query, key, value, *extras):
    """A query that sees no key weighs them all alike. The identity as values gives the weights."""
    layout, extras = op.input_layout, list(extras)
    shift = extras.pop(0) if op.shifted else 0
    kept = extras.pop(0) if op.keep_prob < 1 else 1
    order = [layout.replace("H", "ND").index(letter) for letter in "BNSD"]
    if "H" in layout:
        query = query.unflatten(-1, (op.head_num, -1))
        key = key.unflatten(-1, (-1, query.shape[-1]))
        value = value.unflatten(-1, (key.shape[-2], -1))
    q, k, v = (x.permute(order) for x in (query, key, value))
    k, v = (x.repeat_interleave(op.head_num // x.shape[1], 1) for x in (k, v))
    rows, columns = q.shape[2], k.shape[2]
    seen, start = torch.ones(rows, columns, dtype=torch.bool), columns - rows
    if op.sparse_mode == 0 and extras:
        seen = seen.tril(op.next_tokens).triu(-op.pre_tokens) & ~extras[0]
    elif op.sparse_mode == 4:
        seen = seen.tril(start + op.next_tokens).triu(start - op.pre_tokens)
    elif op.sparse_mode:
        seen = seen.tril(start if op.sparse_mode == 3 else 0)
    blind = ~seen.any(-1, keepdim=True)
    added = torch.where(seen | blind, q.new_zeros(()) + shift * op.scale_value, -torch.inf)
    identity = torch.eye(columns, dtype=q.dtype).expand(*k.shape[:2], -1, -1)
    weights = F.scaled_dot_product_attention(q, k, identity, added, scale=op.scale_value)
    found = (torch.where(blind, 1 / columns, weights) * kept / op.keep_prob) @ v
    found = found.permute([order.index(dim) for dim in range(4)])
    return found.flatten(-2) if "H" in layout else found


FORMS = {
    "FlashAttentionScore": attention,
    "RmsNorm": rms_norm,
    "RotaryPositionEmbedding": rotary,
    "SiLU": lambda op, x: F.silu(x),
    "Swiglu": swiglu,
    "Tril": lambda op, x: x.tril(op.diagonal),
    "Triu": lambda op, x: x.triu(op.diagonal),
}
