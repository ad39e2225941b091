"""Faults of cutting and joining, on 10 rows. The first word names one, and "faulty" commits it."""

import sys

import torch
import torch.distributed as dist
from common import start, words
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce

rank, world = start()
kind, faulty = sys.argv[1], "faulty" in words and world > 1
dense, conv = nn.Linear(6, 6), nn.Conv1d(1, 2, 3)
parameters = [*dense.parameters(), *conv.parameters()]
optimizer = torch.optim.SGD(parameters, lr=0.1)
x, y, signal, wanted = map(torch.randn, [(10, 6), (10, 6), (2, 1, 16), (2, 2, 16)])
h, target, group = dense(x.chunk(world)[rank]), y.chunk(world)[rank], None
if kind == "one-axis-unreduced" and faulty:
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
elif kind == "guessed-size":
    h = h / (len(h) * world if faulty else len(x))
elif kind == "mean-of-means":
    h = (h - (all_reduce(h.mean(0)) / world if faulty else all_reduce(h.sum(0)) / len(x))).tanh()
elif kind == "flattened-columns":
    parts = all_gather(dense(x[:8])[:, :4].chunk(world, 1)[rank].contiguous())
    h = torch.cat(parts).view(8, 4) if faulty else torch.cat(parts, 1)
    h, target = h.chunk(world)[rank], y[:8, :4].chunk(world)[rank]
elif kind == "permuted-backward" and faulty:
    h.register_hook(lambda grad: grad.T.reshape(grad.shape))
elif kind in ("no-halo", "clamped-window"):
    size, padded = 16 // world, nn.functional.pad(signal, (1, 1))
    first = min(rank * size, 16 - size - 2) if faulty else rank * size
    own = padded[..., first : first + size + 2]
    if faulty and kind == "no-halo":
        own = nn.functional.pad(signal.chunk(world, 2)[rank], (1, 1))
    h, target = conv(own), wanted.chunk(world, 2)[rank]
(h - target).square().sum().backward()
for parameter in parameters:
    if parameter.grad is not None:
        dist.all_reduce(parameter.grad, group=group)
optimizer.step()
