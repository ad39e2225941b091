"""What the campaigns found, each as its shrunk case."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.operators import REGISTRY
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases import build, check_derivatives
from simparallel.testing.cases.draws import Seeded
from simparallel.tracing.job import flatten
from tests.networks import normal


def test_a_rank_may_hold_no_row_of_a_convolutions_output():
    def net(x, w):
        return ops.Conv2D(2, (1, 2), pad_mode="same").shard(((1, 1, 3, 1), (1, 1, 1, 1)))(x, w)

    x, w = normal(4, 5, 2, 3), normal(2, 5, 1, 2)
    assert sp.check(net, x, w, devices=6, rules="any")
    output = sp.simulate(net, x, w, devices=6, rules="any").output
    assert output.shard(5).shape == (4, 2, 0, 3)
    last = np.einsum("nih,oi->noh", x[..., 2], w[:, :, 0, 0])
    np.testing.assert_allclose(output.full()[..., 2], last)


@pytest.mark.parametrize("seed", range(4))
def test_a_pending_sum_may_be_reduced_after_an_exact_operator(seed):
    def net(x, w):
        flat = ops.Reshape()(x, (1, 144))
        return x * x, ops.MatMul().shard(((1, 2), (2, 2)))(flat, w)

    x, w = normal(3, 48, seed=seed, dtype=np.float32), normal(144, 4, dtype=np.float32)
    assert sp.check(net, x, w, devices=4, rules="any", precision="native")


def test_a_norm_that_is_exactly_zero_on_one_side_only_is_no_false_alarm():
    def net(x):
        total = ops.ReduceSum().shard(((1, 2),))(x, 1)
        return x * 2, ops.Greater()(ops.ReduceSum()(total * total), 0.0)

    # Added in order these give 1e-20. Each rank's half swallows its small term, which gives 0.
    x = np.tile([0.0, 1.0, -1.0, 1e-20], (2, 1))
    assert sp.simulate(net, x, devices=2).output[1].full().item() is False
    assert sp.check(net, x, devices=2).unproven == ("the output 1",)


def test_16_bit_inputs_that_cancel_exactly_do_not_fail_the_finite_differences():
    x, y = np.array([[1, 2], [3, 4]], np.float16), np.array([[-1, 2], [5, 1]], np.float16)
    assert check_derivatives(sp.check(lambda x, y: ops.Xdivy()(x + y, y), x, y, devices=2))


def test_a_product_that_overflows_on_one_rank_is_a_mismatch_and_is_never_generated():
    def net(x):
        return ops.ReduceProd().shard(((2,),))(x, 0)

    with pytest.raises(sp.Mismatch, match="NaN where the unsharded value is not"):
        sp.check(net, np.array([0, 1, 1e200, 1e200]), devices=2, rules="any")
    campaign = Campaign(0, ("LogSoftmax", "LayerNorm", "UnsortedSegmentProd"), ("network",))
    cases = map(campaign.case, range(30))
    finite = [x for x in cases if all(np.isfinite(y.array).all() for y in x.blueprint.operands)]
    assert len(finite) >= 20
    for case in finite:
        outputs = flatten(case.simulate().output)
        assert not any(np.isnan(output.full()).any() for output in outputs), case


def test_a_product_is_generated_even_if_the_drawn_magnitude_would_overflow_it():
    kind = REGISTRY["UnsortedSegmentProd"]
    options = {"devices": 4, "rules": "mindspore2", "precision": "native"}
    for seed in range(10):
        case = build.single(
            Seeded(seed), (kind,), options, np.float16, kinds_of_data=("magnitude",)
        )
        assert all(np.isfinite(x.full()).all() for x in flatten(case.simulate().output))


def test_a_score_of_minus_infinity_leaves_attention_its_scale_of_rounding():
    # The one key that the query sees scores -inf, so the three hidden ones share the weight.
    query, key = np.full((1, 1, 1, 1), -np.inf), np.ones((1, 1, 4, 1))
    value = np.array([5.0, 1.0, 2.0, -3.0]).reshape(key.shape)
    op = REGISTRY["FlashAttentionScore"](input_layout="BNSD", sparse_mode=2)
    inputs = [query, key, value]
    np.testing.assert_allclose(op.magnitude(inputs, [op.reference(*inputs)]), (1 + 2 + 3) / 3)


def test_the_search_places_an_expansion_that_hands_an_input_back():
    def net(x, gamma, beta, mean, variance):
        return ops.BatchNorm()(x, gamma, beta, mean, variance * variance)[0]

    inputs = np.random.default_rng(0).normal(size=(6, 4))
    options = {"mode": "auto_parallel", "dataset_strategy": "as_used"}
    assert sp.check(net, inputs[:2], *inputs[2:], devices=2, **options)


def test_a_remainder_that_wraps_within_every_step_is_not_judged():
    x, y = np.array([7e29, -3e29]), np.array([0.7, 1.6])
    assert not check_derivatives(sp.check(ops.TruncateMod(), x, y, devices=2))


def test_a_class_that_no_label_names_may_have_an_infinite_weight():
    x, labels, weight = -normal(2, 3), np.array([0, 1], np.int32), np.array([1, 3, np.inf])

    def net(x, weight):
        return ops.NLLLoss().shard(((2, 1), (2,), (1,)))(x, labels, weight)[0]

    assert sp.check(net, x, weight, devices=2, rules="any")
    run = sp.simulate(net, x, weight, devices=2, rules="any", input_grads=True)
    np.testing.assert_allclose(run.output.full(), -(x[0, 0] + 3 * x[1, 1]) / 4)
    np.testing.assert_allclose(run.input_grads[0].full(), [[-0.25, 0, 0], [0, -0.75, 0]])


def test_a_function_that_jumps_is_not_judged_beside_a_huge_output():
    x = np.array([7e29, -3e29])
    assert not check_derivatives(sp.check(lambda x, y: (ops.Sin()(x), -y), x, x / 2, devices=2))


@pytest.mark.parametrize("name", ["ReduceProd", "DropoutGenMask"])
def test_generated_values_stay_in_range_in_float16_and_in_training(name):
    campaign = Campaign(0, (name,), ("operator",), "float16", {"precision": "native"})
    assert campaign.run(range(100)).failures == []
