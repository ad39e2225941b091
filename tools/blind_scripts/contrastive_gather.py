"""mlfoundations/open_clip#616. FAULT=1: gathered features carry no gradient from other ranks."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(6, 4), nn.EmbeddingBag(20, 4)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, images, texts):
        return F.normalize(self.image(images)), F.normalize(self.text(texts)), self.scale.exp()


def gather(features):
    if not FAULT:
        return torch.cat(all_gather(features))
    parts = [torch.empty_like(features) for _ in range(world)]
    dist.all_gather(parts, features.detach())
    parts[rank] = features
    return torch.cat(parts)


model = DDP(Clip())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
data = TensorDataset(torch.randn(36, 6), torch.randint(20, (36, 5)))
loader = DataLoader(data, batch_size=3, sampler=DistributedSampler(data), drop_last=True)
for step, batch in enumerate(loader):
    images, texts, scale = model(*batch)
    logits = scale * gather(images) @ gather(texts).T
    optimizer.zero_grad()
    F.cross_entropy(logits, torch.arange(len(logits))).backward()
    optimizer.step()
    if step == 2:
        break
dist.destroy_process_group()
