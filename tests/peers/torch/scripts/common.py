"""A small language model, and what every script does first. Its words are options."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH = 32, 16, 4, 8, 8
words = set(sys.argv[1:])


def start():
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    return dist.get_rank(), dist.get_world_size()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Model(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(layers)])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)))


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def batches(index=0, count=1, steps=2):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        tokens = tokens.chunk(count)[index].cuda()
        yield tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def train(model, data, optimizer=None, after_backward=lambda: None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, (tokens, targets) in enumerate(data):
        loss = loss_of(model(tokens), targets)
        loss.backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f}")
