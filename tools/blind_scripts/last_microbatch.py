"""deepspeedai/DeepSpeed#7985. FAULT=1: ZeRO-1 reduces before adding the last micro-batch."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
flat = parameters_to_vector(model.parameters()).detach()
master = flat.chunk(world)[rank].clone().requires_grad_()
optimizer = torch.optim.Adam([master], lr=1e-2)
for _ in range(3):
    total = torch.zeros_like(flat)
    for micro in range(2):
        x, y = torch.randn(8, 5).chunk(world)[rank], torch.randn(8, 4).chunk(world)[rank]
        model.zero_grad()
        (F.mse_loss(model(x), y) / 2).backward()
        fresh = parameters_to_vector(p.grad for p in model.parameters())
        if not FAULT:
            total += fresh
        if micro == 1:
            dist.all_reduce(total)
            total /= world
        if FAULT:
            total += fresh
    master.grad = total.chunk(world)[rank].clone()
    optimizer.step()
    dist.all_gather_into_tensor(flat, master.detach())
    vector_to_parameters(flat.clone(), model.parameters())
dist.destroy_process_group()
