"""The language model under each of torch's own kinds of parallelism."""

import torch
import torch.distributed.checkpoint as dcp
from common import Block, Model, batches, start, train, words
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

rank, world = start()
with torch.device("meta" if "meta" in words else "cuda"):
    model = Model()
tp = min(world, 2 if "fsdp2" in words else 4) if "tensor" in words else 1
mesh = init_device_mesh("cuda", (world // tp, tp), mesh_dim_names=("dp", "tp"))
optimizer, after_backward = None, lambda: None

if "tensor" in words:
    between = Shard(1) if "sequence" in words else Replicate()
    plan = {
        "table": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    for name in ("q", "k", "v", "up"):
        plan[f"blocks.*.{name}"] = ColwiseParallel(input_layouts=between)
    for name in ("out", "down"):
        plan[f"blocks.*.{name}"] = RowwiseParallel(output_layouts=between)
    if "sequence" in words and "whole-norms" not in words:
        plan |= {f"blocks.*.{name}": SequenceParallel() for name in ("first", "second")}
    parallelize_module(model, mesh["tp"], plan)
if "fsdp2" in words:
    data = mesh["dp"]
    if "hybrid" in words:
        data = init_device_mesh("cuda", (-(-world // 2), min(world, 2)), mesh_dim_names=("r", "s"))
    policy = MixedPrecisionPolicy(torch.bfloat16 if "bfloat16" in words else None)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=data, mp_policy=policy)
    if "meta" in words:
        model.to_empty(device="cuda")
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()

    def after_backward():
        if "tensor" not in words:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


if "fsdp1" in words:
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.cuda.current_device(),
        use_orig_params="original" in words,
    )

    def after_backward():
        if "local-clip" in words:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        else:
            model.clip_grad_norm_(0.1)


if "ddp" in words:
    model = DistributedDataParallel(model, device_ids=[rank], find_unused_parameters=True)
if "zero" in words:
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
train(
    torch.compile(model) if "compile" in words else model,
    batches(mesh["dp"].get_local_rank(), world // tp),
    optimizer,
    after_backward,
)
if "save" in words:
    if "later" in words:
        group = torch.distributed.new_group(backend="gloo")
        dcp.async_save(model.state_dict(), checkpoint_id="saved", process_group=group).result()
    else:
        dcp.save(model.state_dict(), checkpoint_id="saved")
    dcp.load(model.state_dict(), checkpoint_id="saved")
