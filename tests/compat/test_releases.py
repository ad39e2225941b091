"""Each release has its own rules and numbers, and simparallel's own programs keep theirs."""

import importlib
import pkgutil

import numpy as np
import pytest

import simparallel as sp
from simparallel import compat
from simparallel.cli import main
from simparallel.frontend import mindspore2

X = np.float32([[1, 5], [3, 2]])


def moving_variance(ms):
    norm = ms.nn.BatchNorm1d(2, momentum=0.0).set_train()
    norm(ms.Tensor(X))
    return norm.moving_variance


def gamma_after_decay(ms):
    gamma = ms.Parameter(ms.Tensor([1.0]), "gamma")
    ms.nn.SGD([gamma], 1.0, weight_decay=0.5)((ms.Tensor([0.0]),))
    return gamma


def slope(ms, function, *inputs):
    return ms.ops.GradOperation(get_all=True)(function)(*map(ms.Tensor, inputs))


@pytest.mark.parametrize(
    ("compute", "older", "newer"),
    [
        (lambda ms: ms.Tensor(X).transpose(0, 1), X, X.T),
        (lambda ms: ms.Tensor(X).max(1), [5, 3], [[5, 3], [1, 0]]),
        (lambda ms: ms.ops.Div()(ms.Tensor([7]), ms.Tensor([2])), [3], [3.5]),
        (lambda ms: ms.Tensor(np.int8([100, 100])).sum(), -56, 200),
        (lambda ms: ms.nn.BCELoss()(*[ms.Tensor([0.5, 0.5])] * 2), [np.log(2)] * 2, np.log(2)),
        (lambda ms: ms.nn.PReLU(2, -1.0)(ms.Tensor(-X)), 0 * X, X),
        (lambda ms: slope(ms, ms.ops.Maximum(), [1.0], [1.0]), [[1], [0]], [[0.5], [0.5]]),
        (lambda ms: slope(ms, ms.ops.KLDivLoss(), [0.0], [1.0])[1], [1], [0]),
        (lambda ms: slope(ms, ms.ops.BinaryCrossEntropy(), [0.2], [1.0])[1], [0], [np.log(4)]),
        (moving_variance, [1, 2.25], [2, 4.5]),
        (gamma_after_decay, [0.5], [1]),
        (lambda ms: ms.nn.Dense(400, 400).weight.asnumpy().std().round(3), 0.01, 0.029),
        (lambda ms: ms.nn.Dense(4, 4).bias.asnumpy().any(), False, True),
        (lambda ms: ms.initializer("truncatedNormal", [999]).asnumpy().max() > 0.02, False, True),
    ],
)
def test_a_number_that_mindspore_changed_follows_the_release(follow, compute, older, newer):
    for release, expected in (("1.7", older), ("2", newer)):
        found = np.asarray(compute(follow(release)), float)
        assert found.shape == np.shape(expected)
        np.testing.assert_allclose(found, np.asarray(expected, float), rtol=1e-5)


def test_compiled_code_keeps_the_older_meaning_of_two_methods(ms):
    transposed, largest = ms.jit(lambda x: (x.transpose(0, 1), x.max(1)))(ms.Tensor(X))
    assert (transposed.tolist(), largest.tolist()) == (X.tolist(), [5, 3])


def test_a_program_that_does_not_import_mindspore_keeps_its_results():
    compat.install()
    try:
        assert sp.Tensor(X).max(1).shape == (2,)
        assert sp.plan(sp.ops.Neg(), X, devices=2).partition.settings.rules == "mindspore"
    finally:
        compat.uninstall()


def sharded(primitive, strategy, *more):
    return lambda *tensors: primitive.shard(strategy)(*tensors, *more)


@pytest.mark.parametrize(
    ("net", "inputs", "older_rule"),
    [
        (sp.ops.Neg(), [np.ones((2, 3))], "G3"),
        (lambda x: x[:4] * 2, [np.ones((8, 3))], "slice-part"),
        (sharded(sp.ops.Gather(), ((1, 4), (1,)), 0), [np.ones((8, 8)), [1]], "gather-alignment"),
        (
            sharded(sp.ops.SquaredDifference(), ((1, 4),) * 2),
            [np.ones((4, 4))] * 2,
            "batch-fallback",
        ),
    ],
)
def test_the_newer_rules_accept_what_the_older_refuse(net, inputs, older_rule):
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(net, *inputs, devices=4)
    assert refusal.value.rule == older_rule
    assert sp.check(net, *inputs, devices=4, rules="mindspore2").verdict == "checked"


def test_the_newer_rules_refuse_what_the_older_accept():
    options = {"devices": 24, "mode": "auto_parallel", "search_mode": "recursive_programming"}
    sp.plan(sp.ops.Neg(), np.ones(24), **options)
    with pytest.raises(sp.StrategyError, match="rule search-devices"):
        sp.plan(sp.ops.Neg(), np.ones(24), rules="mindspore2", **options)


SCRIPT = """
import numpy as np
import mindspore as ms
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
def test():
    ms.nn.ReLU().set_auto_parallel().compile(ms.Tensor(np.ones((2, 3), np.float32)))
if __name__ == "__main__":
    test()
"""


@pytest.mark.parametrize("command", ["run", "explain"])
def test_a_command_takes_the_release_and_a_verdict_names_it(tmp_path, capsys, command):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    assert main([command, str(script)]) == 0
    assert command != "run" or "[MindSpore 2]" in capsys.readouterr().out
    assert main([command, "--mindspore", "1.7", str(script)]) == 2
    assert "[MindSpore 1.7]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "line"),
    [([], "1 checked*[[]MindSpore 2]"), (["--mindspore=1.7"], "1 refused [[]MindSpore 1.7]")],
)
def test_pytest_takes_the_release_and_names_it(pytester, flags, line):
    pytester.makepyfile(SCRIPT)
    pytester.runpytest_subprocess("--simparallel", *flags).stdout.fnmatch_lines(f"*{line}")


def test_every_name_that_a_module_offers_exists():
    for info in pkgutil.iter_modules(mindspore2.__path__):
        module = importlib.import_module(f"{mindspore2.__name__}.{info.name}")
        assert [name for name in getattr(module, "__all__", ()) if not hasattr(module, name)] == []


def semi_auto(ms, **options):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4, **options)


def test_attention_takes_dropouts_mask_as_bits_with_the_first_weight_lowest(ms):
    zeros, values = ms.Tensor(np.zeros((1, 8, 1))), ms.Tensor(2.0 ** np.arange(8).reshape(1, 8, 1))
    bits = ms.Tensor(np.full((1, 1, 8, 1), 0b101, np.uint8))
    attend = ms.ops.FlashAttentionScore(1, keep_prob=0.5)
    assert set(attend(zeros, zeros, values, None, bits)[3].asnumpy().flat) == {(1 + 4) / 8 / 0.5}

    def drawn():
        mask = ms.ops.DropoutGenMask(1, 2)((2, 8), 0.5)
        return mask, ms.ops.Reshape()(mask, (2, 1))

    mask, packed = (x.asnumpy() for x in ms.jit(drawn)())
    np.testing.assert_array_equal(packed, np.packbits(mask, 1, "little"))


def test_in_the_newer_rules_only_a_reshape_of_a_parameter_takes_a_strategy():
    reshape, weight = sp.ops.Reshape().shard(((2,),)), sp.Parameter(np.arange(4.0), "weight")
    x, options = np.ones(4), {"devices": 4, "rules": "mindspore2"}
    run = sp.simulate(lambda x: reshape(weight, (2, 2)) * x.sum(), x, **options)
    np.testing.assert_array_equal(run.output.full(), [[0, 4], [8, 12]])
    with pytest.raises(sp.StrategyError, match="reshape-strategy"):
        sp.plan(lambda x: reshape(-x, (2, 2)), x, **options)


def test_a_manual_split_of_a_vector_takes_a_strategy_in_the_newer_rules(ms):
    table = sp.Parameter(ms.common.initializer.initializer("normal", (12,)))
    gather = sp.ops.Gather().shard(((4,), (4,))).add_prim_attr("manual_split", (1, 2, 3, 6))
    indices = np.array([0, 2, 3, 9])

    def net(indices):
        return gather(table, indices, 0)

    run = sp.simulate(net, indices, devices=4, rules="mindspore2")
    np.testing.assert_array_equal(run.output.full().flat, table.asnumpy()[indices])
    with pytest.raises(sp.StrategyError, match="manual-ndim"):
        sp.plan(net, indices, devices=4, rules="mindspore")


@pytest.mark.parametrize(("side", "tensor_map"), [("left", [0, -1]), ("right", [1, -1])])
def test_the_datasets_copies_lie_on_the_side_that_it_is_told(ms, side, tensor_map):
    semi_auto(ms, dataset_strategy=((2, 1),))
    net = ms.nn.wrap.cell_wrapper._VirtualDatasetCell(ms.nn.Tanh())
    net._virtual_dataset.add_prim_attr("repeat_dim_direct", side)
    net.compile(ms.Tensor(np.ones((2, 2))))
    assert next(iter(net.parameter_layout_dict.values()))[:2] == ([2, 2], tensor_map)


def test_graph_mode_refuses_a_reducer_where_strategies_reduce_the_gradients(ms):
    semi_auto(ms)
    ms.set_context(mode=ms.GRAPH_MODE)
    with pytest.raises(sp.StrategyError, match="grad-reducer"):
        ms.nn.DistributedGradReducer([])


def test_a_layout_describes_tiles_input_and_that_of_its_output_the_repeats(ms):
    layout, x = ms.Layout((2, 2), ("dp", "mp")), np.arange(8.0).reshape(4, 2)
    tile = ms.ops.Tile().shard((layout("dp", "None"),), (layout("dp", "mp"),))
    run = sp.simulate(lambda x: tile(x, (1, 2)), x, devices=4, dataset_strategy="as_used")
    np.testing.assert_array_equal(run.output.shard(3), x[2:])
    with pytest.raises(sp.StrategyError, match="unsplit-axis"):
        sp.plan(lambda x: tile(x, (2, 2)), x, devices=4)


def test_a_gate_keeps_its_digits_where_the_sigmoid_alone_underflows():
    x = np.float32([[-101, 990]] * 2)
    found = sp.simulate(lambda x: sp.ops.Swiglu()(x), x, devices=2).output.full()
    np.testing.assert_allclose(found, -101 * np.exp(-101) * 990, rtol=1e-5)


@pytest.mark.parametrize("release", ["2", "1.7"])
def test_an_inconclusive_run_names_its_release(tmp_path, capsys, release):
    (tmp_path / "idle.py").write_text("import mindspore")
    assert main(["run", "--mindspore", release, str(tmp_path / "idle.py")]) == 3
    assert f"[MindSpore {release}]" in " ".join(capsys.readouterr().err.split())


def test_a_choice_between_two_python_integers_is_int64(ms):
    chosen = ms.ops.where(ms.Tensor(X) > 2, 1, 0).asnumpy()
    np.testing.assert_array_equal(chosen, np.where(X > 2, 1, 0), strict=True)
