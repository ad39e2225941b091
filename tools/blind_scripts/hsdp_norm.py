"""ByteDance-Seed/VeOmni#184. FAULT=1: the clipping norm is summed over HSDP's replicas too."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
shards = min(world, 2)
mesh = init_device_mesh("cuda", (world // shards, shards), mesh_dim_names=("replicate", "shard"))
model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.SiLU(), nn.Linear(8, 3)).cuda()
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(3):
    x, y = (torch.randn(16, width, device="cuda").chunk(world)[rank] for width in (6, 3))
    F.mse_loss(model(x), y).backward()
    grads = [p.grad.to_local() for p in model.parameters()]
    squares = sum(grad.square().sum() for grad in grads)
    dist.all_reduce(squares, group=None if FAULT else mesh.get_group("shard"))
    for grad in grads:
        grad.mul_((0.1 / (squares.sqrt() + 1e-6)).clamp(max=1))
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
