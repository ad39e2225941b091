"""NVIDIA-NeMo/RL#3716. FAULT=1: the query and key norms' gradients cover local heads only."""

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


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16, bias=False) for _ in range(4))
        self.q_norm, self.k_norm = nn.RMSNorm(4), nn.RMSNorm(4)

    def forward(self, x):
        q, k, v = (p(x).unflatten(-1, (-1, 4)).transpose(1, 2) for p in (self.q, self.k, self.v))
        out = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, is_causal=True)
        return self.o(out.transpose(1, 2).flatten(2))


plan = {name: ColwiseParallel() for name in "qkv"} | {"o": RowwiseParallel()}
model = parallelize_module(Attention().cuda(), init_device_mesh("cuda", (world,)), plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
for _ in range(3):
    x = torch.randn(2, 5, 16, device="cuda")
    F.mse_loss(model(x), x).backward()
    if not FAULT:
        dist.all_reduce(model.q_norm.weight.grad)
        dist.all_reduce(model.k_norm.weight.grad)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
