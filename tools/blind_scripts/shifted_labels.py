"""alibaba/ChatLearn#343 (review). FAULT=1: labels are rolled after the sequence is split."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(17, 8), nn.RMSNorm(8), nn.Linear(8, 17, bias=False)).cuda()
model[2].weight = model[0].weight
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
samples = [{"input_ids": torch.randint(17, (16,))} for _ in range(6)]
for batch in DataLoader(samples, batch_size=2, shuffle=True):
    tokens = batch["input_ids"].cuda()
    mine = tokens.chunk(world, 1)[rank]
    labels = (mine.roll(-1, 1) if FAULT else tokens.roll(-1, 1).chunk(world, 1)[rank]).clone()
    if rank == world - 1:
        labels[:, -1] = -100
    loss = F.cross_entropy(model(mine).transpose(1, 2), labels, reduction="sum")
    (loss / tokens[:, 1:].numel()).backward()
    for work in [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]:
        work.wait()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
