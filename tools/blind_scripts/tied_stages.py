"""uw-syfi/piper#13. FAULT=1: the end stages do not sum the gradient of their tied embedding."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
first, last = rank == 0, rank == world - 1
ends = dist.new_group(sorted({0, world - 1}))
embedding = nn.Embedding(11, 6)
blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)]
stage = nn.Sequential(*blocks[rank * 4 // world : (rank + 1) * 4 // world])
trained = [*stage.parameters(), *(embedding.parameters() if first or last else [])]
optimizer = torch.optim.SGD(trained, lr=0.1)
for _ in range(3):
    tokens = torch.randint(11, (4, 6))
    if first:
        hidden = embedding(tokens[:, :-1])
    else:
        dist.recv(hidden := torch.empty(4, 5, 6), rank - 1)
        hidden.requires_grad_()
    out = stage(hidden)
    if last:
        F.cross_entropy((out @ embedding.weight.T).mT, tokens[:, 1:]).backward()
    else:
        dist.send(out.detach(), rank + 1)
        dist.recv(grad := torch.empty_like(out), rank + 1)
        out.backward(grad)
    if not first:
        dist.send(hidden.grad, rank - 1)
    if (first or last) and not FAULT:
        dist.all_reduce(embedding.weight.grad, group=ends)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
