"""Random draws depend on seeds, counts and global indices, and on no layout."""

import numpy as np
import pytest
from scipy import stats

import simparallel as sp
from simparallel import nn, ops
from simparallel.frontend.nn.dropout import Dropout
from simparallel.operators.random import _mixed

X = np.random.default_rng(0).uniform(1, 2, (6, 10, 8))


def masks(net, steps=1, **options):
    simulation = sp.Simulation(net, X, **options)
    return [simulation.step().output[1].full() for _ in range(steps)]


def test_the_hash_is_splitmix64():
    states = np.uint64(0x9E3779B97F4A7C15) * np.arange(1, 4, dtype=np.uint64)
    assert _mixed(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize("strategy", [(8, 1, 1), (1, 4, 1), (2, 2, 2), (1, 1, 8), (1, 1, 1)])
def test_every_layout_draws_the_unsharded_masks(strategy):
    sharded = masks(ops.Dropout(0.5, 3).shard((strategy,)), 2, devices=8, rules="any")
    np.testing.assert_array_equal(sharded, masks(ops.Dropout(0.5, 3), 2, devices=1))


def test_steps_calls_seeds_and_primitives_draw_independently():
    shared = ops.Dropout()
    twice = sp.simulate(lambda x: (shared(x)[1], shared(x)[1]), X, devices=2).output
    drawn = [mask.full() for mask in twice] + masks(ops.Dropout(), 2, devices=2)
    drawn += [masks(ops.Dropout(0.5, *seeds))[0] for seeds in ((1, 2), (2, 1), (1, 3))]
    agreement = np.corrcoef([mask.ravel() for mask in drawn]) - np.eye(len(drawn))
    assert np.abs(agreement).max() < 6 / X.size**0.5


def test_kept_elements_and_their_gradients_are_divided_by_keep_prob():
    run = sp.simulate(ops.Dropout(0.8, 1), X, devices=2, input_grads=True)
    y, mask = (part.full() for part in run.output)
    assert stats.binomtest(int(mask.sum()), mask.size, 0.8).pvalue > 0.001
    np.testing.assert_allclose(y, X * mask / 0.8, rtol=1e-15)
    np.testing.assert_allclose(run.input_grads[0].full(), mask / 0.8, rtol=1e-15)


def test_uniform_real_is_uniform_and_the_same_when_split():
    split = ops.UniformReal(5).shard(((2, 4),))
    drawn = sp.simulate(lambda: split((64, 64)), devices=8).output.full()
    np.testing.assert_array_equal(drawn, ops.UniformReal(5)((64, 64)).asnumpy())
    assert stats.kstest(drawn.ravel(), "uniform").pvalue > 0.001


def test_a_generated_mask_is_drawn_where_it_is_used_and_equals_dropouts():
    generate, apply = ops.DropoutGenMask(7), ops.DropoutDoMask().shard(((2, 1, 4),))
    run = sp.simulate(
        lambda x: apply(x, generate(x.shape, 0.5), 0.5),
        X,
        devices=8,
        rules="any",
        dataset_strategy="as_used",
    )
    np.testing.assert_array_equal(run.output.full(), ops.Dropout(0.5, 7)(X)[0].asnumpy())
    assert run.trace == ()


def test_set_seed_repeats_a_layer_and_simulate_leaves_its_count():
    def layer():
        sp.set_seed(1)
        return nn.SequentialCell([Dropout(0.5), Dropout(0.5)])

    net = layer()
    first, again, other = (sp.simulate(n, X, devices=2, steps=2) for n in (net, net, layer()))
    np.testing.assert_array_equal(first.output.full(), again.output.full())
    np.testing.assert_array_equal(first.output.full(), other.output.full())
    earlier = sp.simulate(net, X).params
    assert [count.full() - earlier[k].full() for k, count in first.params.items()] == [1, 1]
    assert 0.15 < np.mean(first.output.full() != 0) < 0.35
    assert sp.check(net, X, devices=2, steps=3).verdict == "checked"


def test_the_layer_drops_only_in_training_and_anew_at_each_call():
    layer = Dropout(0.5)
    np.testing.assert_array_equal(layer(X).asnumpy(), X)
    layer.set_train()
    assert not np.array_equal(layer(X).asnumpy(), layer(X).asnumpy())


def test_a_checkpoint_resumes_the_masks(tmp_path):
    def layer():
        sp.set_seed(2)
        return Dropout(0.5)

    simulation = sp.Simulation(layer(), X, devices=2)
    simulation.step()
    sp.save(tmp_path / "step.safetensors", simulation)
    resumed = sp.Simulation(layer(), X, devices=1)
    sp.load(tmp_path / "step.safetensors", resumed)
    np.testing.assert_array_equal(resumed.step().output.full(), simulation.step().output.full())


@pytest.mark.parametrize("keep_prob", [0, 1.5, -0.1, float("nan")])
def test_keep_prob_must_be_a_probability(keep_prob):
    with pytest.raises(ValueError, match="keep_prob"):
        ops.Dropout(keep_prob)
    with pytest.raises(ValueError, match="keep_prob"):
        ops.DropoutGenMask()((2, 2), float(keep_prob))
