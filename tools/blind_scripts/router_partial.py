"""huggingface/transformers#48205. FAULT=1: the scores' gradient covers local experts only."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FAULT = os.environ.get("FAULT") == "1"
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone())
        return total

    @staticmethod
    def backward(ctx, grad):
        return grad


def summed(grad):
    dist.all_reduce(grad := grad.contiguous().clone())
    return grad


class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 8, bias=False)
        self.experts = nn.Parameter(torch.randn(8, 6, 6).chunk(world)[rank] * 0.2)

    def forward(self, x):
        top, chosen = self.gate(x).softmax(-1).topk(2)
        scores = x.new_zeros(len(x), 8).scatter(1, chosen, top)
        if not FAULT:
            scores.register_hook(summed)
        mine = scores.chunk(world, 1)[rank]
        return Sum.apply(torch.einsum("te,ti,eio->to", mine, x, self.experts))


model = nn.Sequential(Moe(), nn.Tanh(), nn.Linear(6, 5)).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for x, y in DataLoader(TensorDataset(torch.randn(24, 6), torch.randint(5, (24,))), batch_size=8):
    F.cross_entropy(model(x.to("cuda")), y.to("cuda")).backward()
    optimizer.step()
    model.zero_grad()
dist.destroy_process_group()
