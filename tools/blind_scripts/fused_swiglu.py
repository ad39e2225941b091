"""NVIDIA/Megatron-LM#360. FAULT=1: a fused gate and up weight is cut as one matrix."""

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


checkpoint = {"fc1.weight": torch.randn(16, 6) / 3, "fc2.weight": torch.randn(6, 8) / 3}
gate, up = checkpoint["fc1.weight"].chunk(2)
fused = torch.cat([gate.chunk(world)[rank], up.chunk(world)[rank]])
shards = {
    "fc1.weight": checkpoint["fc1.weight"].chunk(world)[rank] if FAULT else fused,
    "fc2.weight": checkpoint["fc2.weight"].chunk(world, 1)[rank],
}
model = nn.ModuleDict(
    {"fc1": nn.Linear(6, 16 // world, bias=False), "fc2": nn.Linear(8 // world, 6, bias=False)}
)
model.load_state_dict(shards)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01)
torch.manual_seed(1)
for _ in range(3):
    x = torch.randn(5, 6)
    gate, up = model.fc1(x).chunk(2, -1)
    optimizer.zero_grad()
    F.mse_loss(Sum.apply(model.fc2(F.silu(gate) * up)), x).backward()
    optimizer.step()
dist.destroy_process_group()
