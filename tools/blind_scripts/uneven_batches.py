"""pytorch/pytorch#33148. FAULT=1: one rank has a batch more than the others, and hangs."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows if FAULT else rows[: len(rows) // 8 * 8]

    def __iter__(self):
        return iter(self.rows[rank::world])


model = DDP(nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for batch in DataLoader(Stream(torch.randn(17, 6)), batch_size=8 // world):
    batch = batch.cuda(non_blocking=True)
    optimizer.zero_grad()
    F.smooth_l1_loss(model(batch[:, :5]), batch[:, 5:]).backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
