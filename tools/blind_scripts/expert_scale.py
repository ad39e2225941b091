"""deepspeedai/DeepSpeed#5259. FAULT=1: experts' gradients are divided by their replica count."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_to_all_single

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
router = nn.Linear(6, 4)
experts = nn.ModuleList([nn.Linear(6, 3) for _ in range(4)][rank * 4 // world :][: 4 // world])
optimizer = torch.optim.Adam([{"params": router.parameters()}, {"params": experts.parameters()}])
for _ in range(3):
    x, y = torch.randn(16, 6).chunk(world)[rank], torch.randn(16, 3).chunk(world)[rank]
    tokens = [torch.empty_like(x) for _ in range(world)]
    dist.all_gather(tokens, x)
    done = torch.stack([expert(torch.cat(tokens)) for expert in experts], 1)
    back = all_to_all_single(torch.empty_like(done), done)
    outputs = torch.cat(back.chunk(world), 1)
    mixed = (router(x).softmax(-1)[..., None] * outputs).sum(1)
    optimizer.zero_grad()
    F.mse_loss(mixed, y).backward()
    for p in router.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world
    for p in experts.parameters():
        p.grad /= 1 if FAULT else world
    optimizer.step()
dist.destroy_process_group()
