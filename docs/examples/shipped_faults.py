"""Three faults of real frameworks, at their smallest.

simparallel run --ranks 2 shipped_faults.py accumulation | context | tokens
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

dist.init_process_group("gloo")
rank, world, fault = dist.get_rank(), dist.get_world_size(), sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
x, y = torch.randn(2, 6, 4)
own = model[rank] if world > 1 and fault != "context" else model
optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
if world == 1 or fault == "context":
    # picotron averages gradients only if there is data parallelism too.
    nn.functional.mse_loss(model(x.chunk(world)[rank]), y.chunk(world)[rank]).backward()
else:
    # picotron's pipeline adds the micro-batches' means. torchtitan's adds their sums, and then
    # divides only the loss that it reports.
    loss = nn.MSELoss(reduction="mean" if fault == "accumulation" else "sum")
    stage = PipelineStage(own, rank, world, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 3, loss, scale_grads=False)
    schedule.step(x) if rank == 0 else schedule.step(target=y)
optimizer.step()
