"""lucidrains/DALLE-pytorch#268. FAULT=1: each rank's scheduler follows its own loss."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FAULT = os.environ.get("FAULT") == "1"


def train(rank, world):
    dist.init_process_group("nccl", rank=rank, world_size=world)
    torch.manual_seed(1)
    model = DDP(nn.Linear(6, 2).to(rank), device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    for x, y in zip(torch.randn(3, 8, 6), torch.randn(3, 8, 2)):
        loss = F.mse_loss(model(x[rank::world].to(rank)), y[rank::world].to(rank))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(average := loss.detach().clone(), dist.ReduceOp.AVG)
        scheduler.step(loss.item() if FAULT else average.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
