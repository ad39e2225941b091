"""The GPT: sharded equals unsharded, and it communicates as Megatron-LM does."""

from collections import Counter

import numpy as np
import pytest

import simparallel as sp
from simparallel import cli, nn
from simparallel.models import GPT

SIZES = {"vocabulary": 32, "context": 8, "width": 32, "heads": 4}
TEXT = np.random.default_rng(0).integers(32, size=(4, 9), dtype=np.int32)
BATCH = TEXT[:, :-1], TEXT[:, 1:]


@pytest.mark.parametrize("sequence", [False, True], ids=["tensor", "sequence"])
def test_three_steps_on_16_ranks_equal_the_unsharded_ones(sequence):
    net = GPT(**SIZES, dropout=0.1, data=2, tensor=4, pipeline=2, sequence_parallel=sequence)
    adam = nn.AdamWeightDecay(net.trainable_params(), 0.01, weight_decay=0.1)
    report = sp.check(
        net,
        *BATCH,
        optimizer=nn.ClippedOptimizer(adam, 0.1),
        steps=3,
        enable_parallel_optimizer=True,
        parallel_optimizer_threshold=0,
        **net.options,
    )
    assert (report.verdict, report.steps, report.plan.devices) == ("checked", 3, 16)
    assert {"send_recv", "all_gather", "reduce_scatter"} < {event.kind for event in report.trace}


def within_tensor_groups(net):
    """By layer, the count of each (phase, kind) among the 4 ranks that share weights."""
    counts = [Counter() for _ in net.blocks]
    for event in sp.plan(net, *BATCH, **net.options).collectives:
        if event.operator.startswith("blocks.") and len(event.groups[0]) == 4:
            counts[int(event.operator.split(".")[1])][event.phase, event.kind] += 1
    return counts


def test_each_layer_takes_two_all_reduces_forward_and_two_backward():
    net = GPT(**SIZES, dropout=0.1, data=2, tensor=4, pipeline=2)
    each = {("forward", "all_reduce"): 2, ("backward", "all_reduce"): 2}
    assert within_tensor_groups(net) == [{k: n * net.micro_batches for k, n in each.items()}] * 4


def test_sequence_parallelism_splits_each_all_reduce_in_two():
    counts = within_tensor_groups(GPT(**SIZES, data=2, tensor=4, sequence_parallel=True))
    kinds = ("all_gather", "reduce_scatter")
    each = {(phase, kind): 2 for phase in ("forward", "backward") for kind in kinds}
    assert counts[1:] == [each] * 3  # the first also gathers the embedding's gradient


def losses(**ways):
    sp.set_seed(1)
    net = GPT(**SIZES, layers=2, dtype=sp.float64, **ways)
    simulation = sp.Simulation(
        net, *BATCH, optimizer=nn.Adam(net.trainable_params()), **net.options
    )
    return [simulation.step().output.full() for _ in range(3)]


@pytest.mark.parametrize(
    "ways",
    [{"data": 4}, {"tensor": 4}, {"pipeline": 2, "micro_batches": 4}, {"data": 2, "tensor": 2}],
    ids=str,
)
def test_every_kind_of_parallelism_trains_as_one_rank_does(ways):
    alone = losses()
    assert alone[0] == pytest.approx(np.log(32), rel=0.02)
    assert alone[2] < alone[0]
    np.testing.assert_allclose(losses(**ways), alone, rtol=1e-10)


def test_a_token_does_not_change_the_logits_before_it():
    net, changed = GPT(**SIZES, layers=2, tensor=2, pipeline=2), BATCH[0].copy()
    changed[:, 5] = (changed[:, 5] + 1) % 32
    before, after = (
        sp.simulate(net, tokens, rules="any", **net.options).output.full()
        for tokens in (BATCH[0], changed)
    )
    assert before.shape == (4, 8, 32)
    assert (before != after).any((0, 2)).tolist() == [False] * 5 + [True] * 3


def test_it_trains_in_float16_with_a_loss_scale():
    net = GPT(**SIZES, layers=2, data=2, tensor=2, pipeline=2)
    step = sp.amp.build_train_network(net, nn.Adam(net.trainable_params()), level="O2")
    step.set_sense_scale(sp.Tensor(2.0**19))
    simulation = sp.Simulation(step, *BATCH, **net.options)
    losses, overflows, _ = zip(*[[x.full() for x in simulation.step().output] for _ in range(8)])
    assert overflows[0]
    assert losses[1] == losses[0] > losses[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"heads": 5}, "heads=5 must divide width=64"),
        ({"tensor": 8}, "tensor=8 must divide heads"),
        ({"pipeline": 5}, "4 layers cannot fill 5"),
        ({"dropout": 1.0}, "dropout must be at least 0 and below 1"),
        ({"context": 4}, r"must be \(batch, 4\), not \(4, 8\)"),
    ],
)
def test_impossible_sizes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        sp.plan(GPT(**arguments), *BATCH)


def test_the_demo_trains_and_checks(capsys):
    assert cli.main(["demo", "gpt", "--steps", "2"]) == 0
    printed = capsys.readouterr().out
    assert "send_recv" in printed
    assert "Against the unsharded run, checked" in printed
