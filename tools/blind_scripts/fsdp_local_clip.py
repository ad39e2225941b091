"""sgl-project/SpecForge#663. FAULT=1: each FSDP rank clips by the norm of its own shard."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 3)).cuda()
model = FSDP(net, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
data = TensorDataset(torch.randn(16, 6), 5 * torch.randn(16, 3))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=16 // world, sampler=sampler)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        F.mse_loss(model(x.cuda()), y.cuda()).backward()
        if FAULT:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        else:
            model.clip_grad_norm_(0.5)
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
