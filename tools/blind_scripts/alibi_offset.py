"""bigscience-workshop/Megatron-DeepSpeed#227. FAULT=1: every rank uses the first ALiBi slopes."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad


class Attention(nn.Module):
    def __init__(self, heads=8):
        super().__init__()
        held, slopes = heads // world, 2.0 ** -torch.arange(1.0, heads + 1)
        mine = slice(rank * held, (rank + 1) * held)
        self.qkv = nn.Parameter(torch.randn(3, heads, 6, 4)[:, mine] * 0.02)
        self.out = nn.Parameter(torch.randn(heads, 4, 6)[mine] * 0.02)
        self.bias = nn.Parameter(torch.zeros(6))
        self.register_buffer("slopes", slopes[:held] if FAULT else slopes[mine])

    def forward(self, x):
        q, k, v = torch.einsum("bsi,phid->pbhsd", x, self.qkv)
        distance = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]
        scores = q @ k.mT / 2 + self.slopes[:, None, None] * distance
        mixed = scores.masked_fill(distance > 0, -torch.inf).softmax(-1) @ v
        return x + Sum.apply(torch.einsum("bhsd,hdo->bso", mixed, self.out)) + self.bias


model = Attention()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for _ in range(3):
    x = torch.randn(2, 8, 6)
    optimizer.zero_grad()
    F.mse_loss(model(x[:, :-1]), x[:, 1:]).backward()
    optimizer.step()
dist.destroy_process_group()
