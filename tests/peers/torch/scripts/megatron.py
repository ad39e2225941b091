"""Hand-written tensor, expert and data parallelism. Words name the faults that people ship."""

import torch
import torch.distributed as dist
from common import BATCH, VOCABULARY, WIDTH, batches, loss_of, start, words
from torch import nn
from torch.nn import functional as F

rank, world = start()
tp = min(world, 2)
dp = world // tp
replica, column = divmod(rank, tp)
tensor = [dist.new_group(list(range(r * tp, r * tp + tp))) for r in range(dp)][replica]
data = [dist.new_group(list(range(c, world, tp))) for c in range(tp)][column]
if "own-seeds" in words:
    torch.manual_seed(column)


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        if "no-backward-sum" not in words:
            dist.all_reduce(grad, group=tensor)
        return grad


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone(memory_format=torch.contiguous_format)
        if "no-forward-sum" not in words:
            dist.all_reduce(x, group=tensor)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def shard(*shape, dim, blocks=1):
    if "own-seeds" in words or "one-seed" in words:
        local = [size // tp if at == dim else size for at, size in enumerate(shape)]
        return nn.Parameter(torch.empty(local).normal_(std=0.3))
    whole = torch.empty(shape).normal_(std=0.3)
    return nn.Parameter(
        torch.cat([x.chunk(tp, dim)[column] for x in whole.chunk(blocks, dim)], dim)
    )


def copied(*shape):
    generator = torch.Generator().manual_seed(column if "unequal-start" in words else 7)
    return nn.Parameter(torch.empty(shape).normal_(std=0.3, generator=generator))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = shard(VOCABULARY, WIDTH, dim=0)

    def forward(self, tokens):
        rows = len(self.weight)
        local = tokens - column * rows
        mine = (local >= 0) & (local < rows)
        padding = 1 if column == 0 or "padding-row" in words else None
        return Leave.apply(F.embedding(local * mine, self.weight, padding) * mine[..., None])


class Up(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = 2 if "fused" in words else 1
        self.weight = shard(2 * WIDTH * self.blocks, WIDTH, dim=0, blocks=self.blocks)
        self.bias = nn.Parameter(torch.zeros(len(self.weight)))

    def forward(self, x):
        h = F.linear(Enter.apply(x), self.weight, self.bias).chunk(self.blocks, -1)
        return F.silu(h[0]) * h[-1]


class Down(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = shard(WIDTH, 2 * WIDTH, dim=1), copied(WIDTH)

    def forward(self, x):
        h = F.linear(x, self.weight)
        if "bias-everywhere" in words:
            return Leave.apply(h + self.bias)
        if "bias-shared" in words:
            return Leave.apply(h + self.bias / tp)
        if "early-activation" in words:
            return Leave.apply(h.relu()) + self.bias
        return Leave.apply(h).relu() + self.bias


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weight = copied(4, WIDTH), shard(4, WIDTH, WIDTH, dim=0)

    def forward(self, x):
        gates = F.linear(x, self.router).softmax(-1)
        gates = Enter.apply(gates * (gates == gates.amax(-1, keepdim=True)))
        mine = gates.chunk(tp, -1)[tp - 1 - column if "rank-order" in words else column]
        return Leave.apply(torch.einsum("bse,bsi,eio->bso", mine, Enter.apply(x), self.weight))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.up, self.down = Table(), nn.LayerNorm(WIDTH), Up(), Down()
        self.experts, self.head = Experts(), copied(VOCABULARY, WIDTH)

    def forward(self, tokens):
        x = F.dropout(self.table(tokens), 0.2 if "dropout" in words else 0)
        x = x + self.down(self.up(self.norm(x)))
        return F.linear(x + self.experts(x), self.head)


model = Model().cuda()
sharded = [model.table.weight, *model.up.parameters(), model.down.weight, model.experts.weight]
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.cuda.manual_seed(rank if "own-masks" in words else replica)
for tokens, targets in batches(steps=3):
    cuts = [BATCH * r // dp + (0 < r < dp and "uneven" in words) for r in range(dp + 1)]
    rows = slice(cuts[replica], cuts[replica + 1])
    share = 1 / dp if "mean-of-means" in words else len(tokens[rows]) / BATCH
    loss = loss_of(model(tokens[rows]), targets[rows]) * share
    (loss / tp if "wrong-size" in words else loss).backward()
    for parameter in model.parameters():
        if not (parameter is model.norm.weight and "forgotten-gain" in words):
            dist.all_reduce(parameter.grad, group=data)
    squares = sum(
        x.grad.square().sum()
        / (1 if any(x is y for y in sharded) or "norm-counts-copies" in words else tp)
        for x in model.parameters()
    )
    dist.all_reduce(squares, group=tensor)
    for parameter in model.parameters():
        parameter.grad *= (0.1 / squares.sqrt()).clamp(max=1) if "clip" in words else 1
    optimizer.step()
    optimizer.zero_grad()
