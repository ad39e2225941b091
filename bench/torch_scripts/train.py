"""DDP on a GPT or a ResNet-18, for `bench.torch_host` and `tools/torch_seeds.py`."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, LENGTH, WIDTH, HEADS = 256, 32, 64, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


class GPT(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(layers)], nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.places.weight)).transpose(1, 2)


def normalised(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalised(inputs, outputs, 3, stride)
        self.second = normalised(outputs, outputs, 3, 1)
        self.skip = normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=["gpt", "resnet18"])
    for name, default in (("layers", 2), ("steps", 3), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--fault", action="store_true", help="one rank's loss counts twice")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(options.seed)
    if options.model == "gpt":
        tokens = torch.randint(VOCABULARY, (4 * options.steps * 256, LENGTH + 1))
        model, data = GPT(options.layers), (tokens[:, :-1], tokens[:, 1:])
    else:
        model, data = resnet18(), (torch.randn(256, 3, 32, 32), torch.randint(10, (256,)))
    samples = torch.utils.data.TensorDataset(*data)
    sampler = torch.utils.data.DistributedSampler(samples, seed=options.seed)
    model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(samples, 4, sampler=sampler)
    for step, (x, y) in zip(range(options.steps), loader):
        with torch.autocast("cpu", enabled=options.bfloat16):
            loss = functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        (loss * (2 if options.fault and rank == 1 else 1)).backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach() / world)
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
