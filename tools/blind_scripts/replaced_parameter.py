"""pytorch/pytorch#12603. FAULT=1: a weight is replaced after DDP has hooked the old one."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2))
pretrained = torch.randn(2, 1, 3, 3) / 3
if not FAULT:
    net[0].weight = nn.Parameter(pretrained)
model = DDP(net, find_unused_parameters=True)
if FAULT:
    net[0].weight = nn.Parameter(pretrained)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(3):
    images, labels = torch.randn(16, 1, 4, 4), torch.randint(2, (16,))
    optimizer.zero_grad()
    F.cross_entropy(model(images[rank::world]), labels[rank::world]).backward()
    optimizer.step()
dist.destroy_process_group()
