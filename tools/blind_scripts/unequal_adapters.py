"""NVIDIA-NeMo/Automodel#3822. FAULT=1: a replicated adapter is drawn per rank, not broadcast."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
base = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).cuda().requires_grad_(False)
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
parallelize_module(base, init_device_mesh("cuda", (world,)), plan)
batches = torch.randn(3, 2, 4, 8, device="cuda")
torch.manual_seed(42 + rank)
adapter = nn.Sequential(nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)).cuda()
nn.init.zeros_(adapter[1].weight)
if not FAULT:
    for p in adapter.parameters():
        dist.broadcast(p.data, 0)
optimizer = torch.optim.AdamW(adapter.parameters(), lr=1e-2)
for x, y in batches:
    F.mse_loss(base(x) + adapter(x), y).backward()
    for p in adapter.parameters():
        dist.all_reduce(p.grad, dist.ReduceOp.AVG)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
