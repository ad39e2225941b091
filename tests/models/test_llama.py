"""The Llama with experts: five kinds of parallelism at once, and the loss that NumPy gives."""

import numpy as np

import simparallel as sp
from simparallel.models import Llama

SIZES = {"vocabulary": 16, "context": 4, "layers": 2, "width": 16}
SPLITS = {"data": 2, "tensor": 2, "pipeline": 2, "sequence_parallel": True}
TEXT = np.random.default_rng(0).integers(16, size=(4, 5), dtype=np.int32)
BATCH = TEXT[:, :-1], TEXT[:, 1:]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def plain_loss(weights):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.gamma"]

    def rotated(x):
        turns = np.exp(1j * np.outer(np.arange(4), [1, 0.01]))[:, None]
        z = (x[..., :2] + 1j * x[..., 2:]) * turns
        return np.concatenate([z.real, z.imag], -1)

    x = weights["embedding.words"][BATCH[0]]
    for block in ("blocks.0", "blocks.1"):
        own = {name.removeprefix(f"{block}."): array for name, array in weights.items()}
        q, k, v = (
            (norm(x, f"{block}.norm1") @ own[f"attention.{name}"]).reshape(4, 4, -1, 4)
            for name in ("query", "key", "value")
        )
        scores = np.einsum("bsnd,btnd->bnst", rotated(q), rotated(k).repeat(2, 2)) / 2
        shares = softmax(np.where(np.tri(4), scores, -np.inf))
        mixed = np.einsum("bnst,btnd->bsnd", shares, v.repeat(2, 2))
        x = x + mixed.reshape(x.shape) @ own["attention.output"]
        for token, row in zip(x.reshape(16, 16), norm(x, f"{block}.norm2").reshape(16, 16)):
            scores = row @ own["experts.router.weight"]
            best = np.argsort(scores)[-2:]
            for expert, share in zip(best, softmax(scores[best])):
                gate, value = (row @ own["experts.up"][expert]).reshape(-1, 2).T
                token += share * (gate / (1 + np.exp(-gate)) * value) @ own["experts.down"][expert]
    shares = softmax(norm(x, "head.norm") @ weights["head.weight"])
    return -np.log(np.take_along_axis(shares, BATCH[1][..., None], -1)).mean()


def test_the_sharded_loss_is_that_of_a_plain_decoder_which_loops_over_tokens():
    net, rng = Llama(**SIZES, **SPLITS), np.random.default_rng(1)
    for parameter in net.get_parameters():
        parameter.set_data(rng.normal(size=parameter.shape) / 2)
    weights = {x.name: x.asnumpy().astype(float) for x in net.get_parameters()}
    loss = sp.simulate(net, *BATCH, **net.options).output.full()
    np.testing.assert_allclose(loss, plain_loss(weights), rtol=1e-5)


def test_two_steps_under_all_five_kinds_of_parallelism_equal_the_unsharded_ones():
    net = Llama(**SIZES, **SPLITS)
    adam = sp.nn.AdamWeightDecay(net.trainable_params(), 0.01)
    report = sp.check(net, *BATCH, optimizer=adam, steps=2, randomize=True, **net.options)
    assert (report.verdict, report.plan.devices) == ("checked", 8)
    kinds = {event.kind for event in report.trace}
    assert {"all_reduce", "all_gather", "reduce_scatter", "send_recv"} <= kinds


def test_the_ranks_of_popular_experts_receive_more_tokens():
    net = Llama(**SIZES | {"layers": 1}, chosen=1, data=2)
    for parameter in net.get_parameters():
        parameter.set_data(np.ones(parameter.shape))
    net.blocks[0].experts.router.weight.set_data(np.eye(16, 4, 3))  # all choose the last expert
    run = sp.simulate(net, *BATCH, **net.options)
    (there,) = [x for x in run.trace if "ToSlots" in x.operator and x.phase == "forward"]
    # Rank 1 gets the other's 8 tokens, and each expert that none chose gets one empty row.
    assert there.bytes == (2 + 1 + 8) * 16 * 4
