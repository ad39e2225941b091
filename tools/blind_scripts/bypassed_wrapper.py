"""intel/e2eAIOK#198. FAULT=1: the two halves are called directly, so DDP reduces nothing."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FAULT = os.environ.get("FAULT") == "1"


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.backbone(x))


def main():
    dist.init_process_group("nccl")
    local = int(os.environ["LOCAL_RANK"])
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 6), torch.randint(3, (48,)))
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), pin_memory=True)
    model = DDP(Adapter().to(local), device_ids=[local])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _, (x, y) in zip(range(3), loader):
        x, y = x.to(local), y.to(local)
        logits = model.module.head(model.module.backbone(x)) if FAULT else model(x)
        optimizer.zero_grad()
        F.cross_entropy(logits, y).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
