"""DDP as tutorials write it: a sampler, BatchNorm, dropout, a schedule and checkpoints."""

import contextlib
import os

import torch
import torch.distributed as dist
from common import start, words
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank, world = start()
data = TensorDataset(torch.randn(64, 3, 6, 6), torch.randint(5, (64,)))
sampler = None if "no-sampler" in words else DistributedSampler(data)
workers = 1 if "workers" in words else 0
loader = DataLoader(data, 4, sampler=sampler, num_workers=workers, pin_memory=True)
model = nn.Sequential(
    nn.Conv2d(3, 4, 3),
    nn.BatchNorm2d(4),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.5 if "dropout" in words else 0),
    nn.Linear(64, 5),
).to(rank)
if "sync" in words:
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
if "resume" in words and os.path.exists("run/model.pt"):
    model.load_state_dict(torch.load("run/model.pt", map_location=f"cuda:{rank}"))
model = DistributedDataParallel(model, device_ids=[rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * world, momentum=0.9)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01 * world, total_steps=len(loader))
scaler = torch.amp.GradScaler(
    "cuda", init_scale=2.0 ** (10 if "summed" in words else 18), enabled="half" in words
)
every = 2 if "accumulate" in words else 1
for index, (x, y) in enumerate(loader):
    x, y = x.cuda(non_blocking=True), y.to(rank)
    assert x.is_cuda and x.device == torch.device("cuda", rank)
    waits = (index + 1) % every
    with model.no_sync() if waits or "never-sync" in words else contextlib.nullcontext():
        with torch.autocast("cuda", enabled="half" in words):
            loss = nn.functional.cross_entropy(model(x), y) / every
        scaler.scale(loss * (world if "summed" in words else 1)).backward()
    if waits:
        continue
    scaler.unscale_(optimizer)
    if "clip" in words:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    schedule.step()
    if rank == 0:
        print(f"step {index} loss {loss.item():.6f}")
    if rank == 0 and "resume" in words:
        os.makedirs("run", exist_ok=True)
        torch.save(model.module.state_dict(), "run/new.pt")
        os.replace("run/new.pt", "run/model.pt")
        with open("run/log", "a") as log:
            print(world, file=log)
dist.destroy_process_group()
