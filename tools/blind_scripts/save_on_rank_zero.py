"""EleutherAI/bergson#380. FAULT=1: only rank 0 gathers FSDP's sharded moments to save them."""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4))
fully_shard(model)
model.to_empty(device="cuda")
for layer in (model[0], model[2]):
    layer.reset_parameters()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
data = TensorDataset(torch.arange(96.0).view(16, 6).sin(), torch.arange(16) % 4)
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=False))
for x, y in loader:
    F.cross_entropy(model(x.cuda()), y.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
if rank == 0 or not FAULT:
    moments = [state["exp_avg_sq"].full_tensor().cpu() for state in optimizer.state.values()]
    if rank == 0:
        with tempfile.TemporaryFile() as file:
            torch.save(moments, file)
dist.barrier()
dist.destroy_process_group()
