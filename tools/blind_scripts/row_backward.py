"""huggingface/nanotron#172. FAULT=1: a row-parallel layer gathers its input's gradient."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)


def gathered(rows):
    whole = rows.new_empty(len(rows) * world, rows.shape[1])
    dist.all_gather_into_tensor(whole, rows.contiguous())
    return whole


class RowLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        out = x.new_empty(len(x) // world, len(weight))
        dist.reduce_scatter_tensor(out, F.linear(x, weight))
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        whole = gathered(grad)
        return gathered(grad @ weight) if FAULT else whole @ weight, whole.T @ x


torch.manual_seed(100 + rank)  # each rank draws its own shards
model = nn.ModuleDict(
    {"up": nn.Linear(6, 16 // world, bias=False), "down": nn.Linear(16 // world, 6, bias=False)}
).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(1)
for _ in range(3):
    x, y = torch.randn(8, 6).cuda(), torch.randn(8, 6).cuda()
    out = RowLinear.apply(F.gelu(model.up(x)), model.down.weight)
    (F.mse_loss(out, y.chunk(world)[rank]) / world).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
