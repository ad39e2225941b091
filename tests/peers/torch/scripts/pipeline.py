"""Pipeline schedules. Each stage numbers its layers from 0."""

import sys

import torch
from common import Model, batches, loss_of, start, words
from torch import nn
from torch.distributed import pipelining

rank, world = start()
schedule = getattr(pipelining, f"Schedule{sys.argv[1]}")
each = 1 if sys.argv[1] in ("GPipe", "1F1B") else 2
whole = Model(layers=6)
layers, count = [whole.table, *whole.blocks, whole.head], world * each
size, device = len(layers) // count, torch.device("cuda", rank)
indices = [rank, count - 1 - rank] if "ZBV" in sys.argv[1] else range(rank, count, world)
parts = [nn.Sequential(*layers[i * size : (i + 1) * size]).to(device) for i in indices]
stages = [pipelining.PipelineStage(part, i, count, device) for part, i in zip(parts, indices)]
scaled = "unscaled" not in words or world == 1
pipeline = schedule(stages if each > 1 else stages[0], 4, loss_fn=loss_of, scale_grads=scaled)
optimizers = [torch.optim.AdamW(part.parameters(), lr=0.01) for part in parts]
for step, (tokens, targets) in enumerate(batches()):
    losses = []
    last = {"target": targets, "losses": losses} if count - 1 in indices else {}
    pipeline.step(*([tokens] if rank == 0 else []), **last)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if losses:
        print(f"step {step} loss {sum(losses).item() / 4:.6f}")
