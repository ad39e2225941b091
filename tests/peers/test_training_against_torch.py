"""Sharded optimizers and the sharded GPT against PyTorch on one device, in float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import simparallel as sp
from simparallel import nn
from simparallel.models import GPT
from tests.networks import megatron, normal

SHARDED = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}


def tensors_of(net):
    return {p.name: torch.tensor(p.asnumpy(), requires_grad=True) for p in net.trainable_params()}


def assert_same(ours, theirs, relative=1e-9):
    theirs = theirs.detach().numpy()
    allowed = relative * np.abs(theirs).max() + 1e-14
    np.testing.assert_allclose(ours.full(), theirs, rtol=0, atol=allowed)


def as_in_mindspore(eps, corrected, rate=None, decay=0.0):
    """Set PyTorch's Adam to add eps to the uncorrected root, and to drop the correction or not."""

    def adjust(optimizer, t):
        first, second = 1 - 0.9**t, math.sqrt(1 - 0.999**t)
        for group in optimizer.param_groups:
            group["eps"] = eps / second
            if not corrected:
                group["lr"] = rate * first / second
                group["weight_decay"] = group.get("decays", 1) * decay * rate / group["lr"]

    return adjust


def with_rates(rate):
    return lambda optimizer, t: optimizer.param_groups[0].update(lr=rate(t - 1))


OPTIMIZERS = {
    "SGD": (lambda p: nn.SGD(p, 0.01), lambda p: torch.optim.SGD(p, 0.01), None),
    "SGD-dampened": (
        lambda p: nn.SGD(p, 0.01, 0.9, 0.3, 0.1),
        lambda p: torch.optim.SGD(p, 0.01, 0.9, 0.3, 0.1),
        None,
    ),
    "SGD-nesterov": (
        lambda p: nn.SGD(p, 0.01, 0.9, nesterov=True),
        lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True),
        None,
    ),
    "Momentum-scheduled": (
        lambda p: nn.Momentum(p, nn.ExponentialDecayLR(0.01, 0.5, 1), 0.9, 0.1),
        lambda p: torch.optim.SGD(p, 0.01, 0.9, weight_decay=0.1),
        with_rates(lambda step: 0.01 * 0.5**step),
    ),
    "Adam": (
        lambda p: nn.Adam(p, 0.01, eps=1e-3, weight_decay=0.1),
        lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
        as_in_mindspore(1e-3, True),
    ),
    "AdamWeightDecay": (
        lambda p: nn.AdamWeightDecay(p, 0.01, eps=1e-3, weight_decay=0.1),
        torch.optim.AdamW,
        as_in_mindspore(1e-3, False, 0.01, 0.1),
    ),
    "AdaFactor": (
        lambda p: nn.AdaFactor(p, beta1=None),
        lambda p: torch.optim.Adafactor(p, eps=(1e-15, 1e-3)),
        None,
    ),
}


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_five_updates_equal_torch(name, clip):
    ours, theirs, adjust = OPTIMIZERS[name]
    net, x = megatron(), normal(16, 16)
    weights, optimizer = tensors_of(net), ours(net.trainable_params())
    optimizer = nn.ClippedOptimizer(optimizer, clip) if clip else optimizer
    run = sp.simulate(net, x, devices=8, optimizer=optimizer, steps=5, **SHARDED)
    peer = theirs(list(weights.values()))
    for t in range(1, 6):
        peer.zero_grad()
        (torch.relu(torch.tensor(x) @ weights["w1"]) @ weights["w2"]).sum().backward()
        if clip:
            clip_exactly(weights.values(), clip)
        if adjust:
            adjust(peer, t)
        peer.step()
    for key, weight in weights.items():
        assert_same(run.params[key], weight)


def clip_exactly(weights, limit):
    """PyTorch adds 1e-6 to the norm, and this takes it off again."""
    weights = list(weights)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
    assert norm > limit
    torch.nn.utils.clip_grads_with_norm_(weights, limit, norm - 1e-6)


def gpt_loss(w, tokens, targets, layers, heads):
    def dense(x, name):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.gamma"], w[f"{name}.beta"], 1e-5)

    x = F.embedding(tokens, w["embedding.words"]) + w["embedding.positions"]
    for block in (f"blocks.{layer}" for layer in range(layers)):
        y = norm(x, f"{block}.norm1")
        q, k, v = (
            dense(y, f"{block}.attention.{name}").unflatten(-1, (heads, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + dense(y, f"{block}.attention.output")
        y = F.gelu(dense(norm(x, f"{block}.norm2"), f"{block}.up"), approximate="tanh")
        x = x + dense(y, f"{block}.down")
    logits = F.linear(norm(x, "head.norm"), w["embedding.words"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
def test_three_steps_of_the_gpt_on_16_ranks_equal_torch(sequence):
    ways = {"data": 2, "tensor": 4, "pipeline": 2, "sequence_parallel": sequence}
    net = GPT(64, 8, layers=4, width=32, heads=4, dtype=sp.float64, **ways)
    for index, parameter in enumerate(net.trainable_params()):
        parameter.set_data(parameter.asnumpy() + normal(*parameter.shape, seed=index) / 5)
    weights = tensors_of(net)
    kept = [w for name, w in weights.items() if name.endswith(("gamma", "beta"))]
    decayed = [w for name, w in weights.items() if not name.endswith(("gamma", "beta"))]
    peer = torch.optim.AdamW([{"params": decayed}, {"params": kept, "decays": 0}])
    adam = nn.AdamWeightDecay(net.trainable_params(), 0.01, weight_decay=0.1)
    text = np.random.default_rng(0).integers(64, size=(3, 8, 9))
    batches = [(rows[:, :-1], rows[:, 1:]) for rows in text]
    optimizer = nn.ClippedOptimizer(adam, 0.5)
    simulation = sp.Simulation(net, *batches[0], optimizer=optimizer, **net.options, **SHARDED)
    for t, batch in enumerate(batches, 1):
        run = simulation.step(*batch)
        peer.zero_grad()
        loss = gpt_loss(weights, *map(torch.tensor, batch), layers=4, heads=4)
        loss.backward()
        assert_same(run.output, loss)
        assert run.grads.keys() == weights.keys()
        for name, weight in weights.items():
            assert_same(run.grads[name], weight.grad)
        clip_exactly(weights.values(), 0.5)
        as_in_mindspore(1e-6, False, 0.01, 0.1)(peer, t)
        peer.step()
        for name, weight in weights.items():
            assert_same(run.params[name], weight)
