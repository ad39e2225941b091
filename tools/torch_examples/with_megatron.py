"""Megatron-Core's tensor-parallel layers, with sequence parallelism if the script is given `sp`."""

import sys

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from torch import Tensor, nn

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
world = dist.get_world_size()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=world)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
sequence = "sp" in sys.argv and world > 1
config = ModelParallelConfig(tensor_model_parallel_size=world, sequence_parallel=sequence)
shared = {"config": config, "init_method": lambda weight: nn.init.normal_(weight, std=0.3)}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = tensor_parallel.VocabParallelEmbedding(
            32, 16, reduce_scatter_embeddings=sequence, **shared
        )
        self.up = tensor_parallel.ColumnParallelLinear(16, 32, **shared)
        self.down = tensor_parallel.RowParallelLinear(
            32, 16, bias=False, input_is_parallel=True, skip_bias_add=False, **shared
        )
        self.head = tensor_parallel.ColumnParallelLinear(16, 32, bias=False, **shared)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.table(tokens) if sequence else self.table(tokens).transpose(0, 1).contiguous()
        logits = self.head(x + self.down(self.up(x)[0].tanh())[0])[0]
        return tensor_parallel.vocab_parallel_cross_entropy(logits, tokens.T.contiguous()).mean()


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(3):
    model(torch.randint(32, (2, 8)).cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
