"""NVIDIA/Megatron-LM#737. FAULT=1: label smoothing averages over the local vocabulary only."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad


VOCABULARY, SMOOTHING = 16, 0.1
held = VOCABULARY // world
whole = torch.empty(VOCABULARY, 6).normal_(std=0.3)
head = nn.Linear(6, held, bias=False, device="cuda")
with torch.no_grad():
    head.weight.copy_(whole[rank * held : (rank + 1) * held])
optimizer = torch.optim.Adam(head.parameters(), lr=1e-2)
generator = torch.Generator().manual_seed(1)
for _ in range(3):
    hidden = torch.randn(10, 6, generator=generator).cuda()
    labels = torch.randint(VOCABULARY, (10,), generator=generator).cuda()
    logits = head(hidden)
    dist.all_reduce(largest := logits.detach().amax(-1), dist.ReduceOp.MAX)
    logits = logits - largest[:, None]
    normalizer = Sum.apply(logits.exp().sum(-1)).log()
    mine = F.one_hot(labels, VOCABULARY).chunk(world, -1)[rank]
    target = Sum.apply((logits * mine).sum(-1))
    mean = logits.mean(-1) if FAULT else Sum.apply(logits.sum(-1)) / VOCABULARY
    (normalizer - (1 - SMOOTHING) * target - SMOOTHING * mean).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
