"""What a script sees of its GPUs."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import simparallel as sp
from simparallel.torch import run

on_a_rank = pytest.mark.ranks(1)


@pytest.mark.ranks(2)
def test_tensors_know_their_device():
    rank = torch.distributed.get_rank()
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    torch.cuda.set_device(rank)
    model, x = nn.Linear(2, 2).to(rank), torch.ones(2, device="cuda")
    model(x).sum().backward()
    for tensor in (model.weight, model.weight.grad, x * 2, torch.zeros(1, device=x.device)):
        assert tensor.is_cuda and tensor.device == torch.device("cuda", rank)
    assert not x.cpu().is_cuda and not torch.ones(1).is_cuda and not model.cpu().bias.is_cuda
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.to("cuda:2")


@on_a_rank
def test_moving_copies_and_staying_does_not():
    host = torch.zeros(1)
    device = host.cuda()
    snapshot = device.cpu()
    device.to("cuda").add_(1)
    assert (host.item(), device.item(), snapshot.item()) == (0, 1, 0)


@on_a_rank
def test_seeding_the_device_leaves_the_cpus_numbers_alone():
    torch.manual_seed(0)
    expected = torch.rand(2)
    torch.manual_seed(0)
    torch.cuda.manual_seed(5)
    first, state = torch.rand(2, device="cuda"), torch.cuda.get_rng_state()
    second = torch.rand(2, device="cuda")
    assert torch.equal(torch.rand(2), expected)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(2, device="cuda"), second)
    own = torch.Generator("cuda").manual_seed(5)
    assert torch.equal(torch.rand(2, device="cuda", generator=own), first)
    assert isinstance(own, torch.Generator)


@on_a_rank
def test_a_checkpointed_dropout_repeats_its_mask():
    torch.cuda.manual_seed(5)
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(nn.functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@on_a_rank
def test_autocast_and_streams_work():
    x, stream, event = torch.ones(2, 2).cuda(), torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(stream), torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float16 and torch.is_autocast_enabled()
        with torch.amp.autocast("cuda", torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
    torch.cuda.current_stream().wait_event(event)
    assert torch.cuda.max_memory_allocated() == 0


def test_sync_batch_norm_is_batch_norm_of_all_rows():
    x, weights = torch.randn(2, 7, 3, 4, dtype=torch.float64)

    def outcome(layer, rows):
        part = x[rows].clone().requires_grad_()
        (layer.double()(part) * weights[rows]).sum().backward()
        return part.grad, layer.weight.grad, layer.running_var

    first, second = run(
        lambda rank: outcome(nn.SyncBatchNorm(3), [slice(2), slice(2, 7)][rank]), ranks=2
    )
    joined = torch.cat([first[0], second[0]]), first[1] + second[1], second[2]
    torch.testing.assert_close(joined, outcome(nn.BatchNorm1d(3), slice(None)))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda: torch.cuda.CUDAGraph(), "torch.cuda.CUDAGraph"),
        (lambda: __import__("flash_attn"), "flash_attn"),
        (lambda: torch.cuda.current_blas_handle(), "current_blas_handle"),
        (
            lambda: torch._cudnn_rnn_flatten_weight([torch.ones(1)], 1, 1, 1, 1, 0, 1, True, True),
            "_cudnn",
        ),
    ],
)
def test_what_needs_a_real_gpu_is_refused_by_name(function, name):
    with pytest.raises(sp.Unsupported, match=name):
        run(function, ranks=1)


@pytest.mark.ranks(2)
def test_attention_takes_dtensors_that_are_split_by_heads():
    torch.manual_seed(0)
    whole = torch.randn(2, 4, 3, 8, device="cuda", requires_grad=True)
    mesh = init_device_mesh("cuda", (2,))
    split = distribute_tensor(whole.detach(), mesh, [Shard(1)]).requires_grad_()
    expected, found = (
        nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True) for x in (whole, split)
    )
    (expected.square().sum() + found.full_tensor().square().sum()).backward()
    torch.testing.assert_close(found.full_tensor(), expected)
    torch.testing.assert_close(split.grad.full_tensor(), whole.grad)
