"""pytorch/torchtitan#1732. FAULT=1: the schedule rescales gradients that it accumulated before."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
MICRO, ACCUMULATE = 4, 2
device = torch.device("cuda", rank)
layers = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)]
model = nn.Sequential(*layers[rank * 4 // world : (rank + 1) * 4 // world]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def micro_loss(out, target):
    return F.mse_loss(out, target) / ACCUMULATE / (1 if FAULT else MICRO)


if world > 1:
    stage = PipelineStage(model, rank, world, device)
    schedule = Schedule1F1B(stage, MICRO, loss_fn=micro_loss, scale_grads=FAULT)
batches = [(torch.randn(8, 6).to(device), torch.randn(8, 6).to(device)) for _ in range(4)]
for index, (x, y) in enumerate(batches, 1):
    if world == 1:
        (F.mse_loss(model(x), y) / ACCUMULATE).backward()
    elif rank == 0:
        schedule.step(x)
    else:
        schedule.step(target=y if rank == world - 1 else None)
    if index % ACCUMULATE == 0:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
