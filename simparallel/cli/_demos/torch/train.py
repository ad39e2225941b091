"""A mixture of experts on torch.distributed. With --fault it forgets to scale their gradients."""

import argparse
import os
import warnings

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_to_all_single

EXPERTS, WIDTH, BATCH = 4, 16, 32


class Experts(nn.Module):
    """Each rank holds some of the experts. Every sample visits all of them."""

    def __init__(self, rank: int, world: int) -> None:
        super().__init__()
        self.world = world
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH).chunk(world)[rank] / 4)

    def forward(self, x: Tensor) -> Tensor:
        sent = x.repeat(self.world, 1, 1)
        arrived = all_to_all_single(torch.empty_like(sent), sent)
        done = torch.einsum("rbi,eio->rebo", arrived, self.weight).tanh().contiguous()
        back: Tensor = all_to_all_single(torch.empty_like(done), done)
        return back.flatten(0, 1)


class Mixture(nn.Module):
    def __init__(self, rank: int, world: int) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Experts(rank, world)

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("be,ebo->bo", self.router(x).softmax(-1), self.experts(x))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", action="store_true")
    fault = parser.parse_args().fault
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    model = Mixture(rank, world).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    x = torch.randn(BATCH, WIDTH).chunk(world)[rank].cuda()
    for step in range(1, 1001):
        loss = (model(x) - x.tanh()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.router.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        if not fault:  # an expert has summed over every rank's mean
            model.experts.weight.grad /= world
        optimizer.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    main()
