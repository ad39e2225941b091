"""`integrated_save=False`: a rank's file holds its slices, and training resumes from them."""

import re

import numpy as np
import pytest

import simparallel as sp
from simparallel.cli import main
from simparallel.frontend.mindspore2 import ckpt

PARTS = """
import numpy as np
import mindspore as ms
from mindspore import nn, ops
from mindspore.communication import get_rank, init
init()
rank = get_rank()
ms.set_context(mode=ms.GRAPH_MODE)
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True, {options})
x, y, a, b = np.random.default_rng(0).normal(size=(4, 8, 8)).astype(np.float32)
batch = ms.Tensor(x), ms.Tensor(y)

class Layer(nn.Cell):
    def __init__(self, start, strategy):
        super().__init__()
        self.w, self.matmul = ms.Parameter(start, "w"), ops.MatMul().shard(strategy)
    def construct(self, x):
        return self.matmul(x, self.w)

def parts(scale=1):
    net = nn.SequentialCell(Layer(a * scale, ((1, 1), (1, 2))), Layer(b * scale, ((1, 2), (2, 1))))
    loss = nn.WithLossCell(net, nn.MSELoss())
    if ms.get_auto_parallel_context("pipeline_stages") > 1:
        net[0].pipeline_stage, net[1].pipeline_stage = 0, 1
        loss = nn.PipelineCell(loss, 2)
    optimizer = nn.{optimizer}
    return net, optimizer, nn.TrainOneStepCell(loss, optimizer)

net, optimizer, step = parts()
"""
RESUME = """
step(*batch)
if rank == 0:
    ms.save_checkpoint(step, "whole")
ms.save_checkpoint(step, f"rank{rank}", integrated_save=False)
step(*batch)
for name in (f"rank{rank}", "whole"):
    again, _, resumed = parts(scale=0)
    resumed.compile(*batch)
    assert ms.load_param_into_net(resumed, ms.load_checkpoint(name)) == ([], [])
    resumed(*batch)
    for ours, theirs in zip(resumed.get_parameters(), step.get_parameters(), strict=True):
        np.testing.assert_array_equal(ours.asnumpy(), theirs.asnumpy(), ours.name)
"""
SHARDED = (
    "enable_parallel_optimizer=True, parallel_optimizer_config={'parallel_optimizer_threshold': 0}"
)
MOMENTUM = "Momentum(net.trainable_params(), 0.01, 0.9)"
SGD = "SGD(net.trainable_params(), 0.01, 0.9, 0.5)"
LOW, HIGH, ALL = slice(4), slice(4, 8), slice(8)
# MindSpore puts the copies last in a device matrix, so neighbours have the same half.
HALVES = [LOW, LOW, HIGH, HIGH]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, options="", optimizer=MOMENTUM):
        script = PARTS.format(options=options, optimizer=optimizer) + source
        (tmp_path / "train.py").write_text(script)
        return main(["run", "--ranks", "4", "train.py"]), "".join(capsys.readouterr())

    return run


def read(name):
    with open(f"{name}.ckpt", "rb") as file:
        return ckpt.decode(file.read())


@pytest.mark.parametrize(
    ("options", "optimizer", "states", "first", "second"),
    [
        ("", MOMENTUM, ["moments."], [(ALL, half) for half in HALVES], HALVES),
        (
            SHARDED,
            SGD,
            ["accum.", "stat."],
            [(LOW, LOW), (HIGH, LOW), (LOW, HIGH), (HIGH, HIGH)],
            [(slice(start, start + 2),) for start in (0, 2, 4, 6)],
        ),
        (
            "pipeline_stages=2",
            SGD,
            ["accum.", "stat."],
            [(ALL, LOW), (ALL, HIGH), None, None],
            [None, None, (LOW,), (HIGH,)],
        ),
    ],
)
def test_a_ranks_file_has_its_slices_and_training_resumes_from_them(
    run, options, optimizer, states, first, second
):
    status, text = run(RESUME, options, optimizer)
    assert status == 0, text
    whole = read("whole")
    for rank in range(4):
        own = read(f"rank{rank}")
        assert own["global_step"].tolist() == [1]
        for weight, box in (("0.w", first[rank]), ("1.w", second[rank])):
            for name in [prefix + weight for prefix in ("", *states)]:
                if box is None:
                    assert name not in own
                else:
                    np.testing.assert_array_equal(own[name], whole[name][box], strict=True)


def test_adafactors_rows_and_columns_are_split_as_their_weight_is(run):
    status, text = run(RESUME, optimizer="AdaFactor(net.trainable_params())")
    assert status == 0, text
    whole, own = read("whole"), read("rank2")
    for name, box in {"row_0.w": ALL, "col_0.w": HIGH, "row_1.w": HIGH, "col_1.w": ALL}.items():
        assert own[f"exp_avg_sq_{name}"].tolist() == whole[f"exp_avg_sq_{name}"][box].tolist()


def test_a_functional_step_goes_on_from_the_slices_of_its_network_and_optimizer(run):
    status, text = run("""
gradient = ms.grad(lambda x, y: nn.MSELoss()(net(x), y), None, optimizer.parameters)
optimizer(gradient(*batch))
ms.save_checkpoint(net.trainable_params(), f"net{rank}", False)
ms.save_checkpoint(optimizer, f"optimizer{rank}", False, format="safetensors")
optimizer(gradient(*batch))
expected = net[0].w.asnumpy()
ms.load_checkpoint(f"optimizer{rank}", optimizer, format="safetensors")
ms.load_checkpoint(f"net{rank}", net)
optimizer(gradient(*batch))
np.testing.assert_array_equal(net[0].w.asnumpy(), expected)
assert ms.load_checkpoint(f"optimizer{rank}", format="safetensors")["moments.0.w"].shape == (8, 4)
""")
    assert status == 0, text
    assert read("net3")["1.w"].shape == (4, 8)


def test_model_checkpoint_writes_each_ranks_slices(run):
    status, text = run("""
config = ms.train.CheckpointConfig(5, integrated_save=False)
saving = ms.train.ModelCheckpoint("net", f"rank{rank}", config)
ms.Model(step).train(2, ms.dataset.NumpySlicesDataset((x[None], y[None])), saving)
ms.save_checkpoint(net, f"whole{rank}")
""")
    assert status == 0, text
    assert read("rank3/net-2_1")["0.w"].tolist() == read("whole0")["0.w"][:, 4:].tolist()


SAVED = "step(*batch)\nms.save_checkpoint(net, f'rank{rank}', False)\nstep(*batch)\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("step(*batch)\nms.save_checkpoint(net, 'one', False)", "two ranks write one.ckpt"),
        (f"{SAVED}ms.load_checkpoint(f'rank{{rank % 2 * 2}}', net)", "Ranks 0 and 1 hold the same"),
        (f"{SAVED}ms.load_checkpoint(f'rank{{rank}}', parts()[0])", "that has been compiled"),
        (f"{SAVED}if rank: ms.load_checkpoint(f'rank{{rank}}', net)", "rank 0 returned without"),
        (
            f"{SAVED}ms.load_checkpoint(f'rank{{rank}}', net, "
            "choice_func=lambda name: rank < 3 or name == '1.w')",
            "'0.w' is loaded on some .* not on rank 3",
        ),
    ],
)
def test_slices_that_would_be_lost_or_do_not_make_a_whole_are_refused(run, source, message):
    status, text = run(source)
    assert status != 0
    assert re.search(message, " ".join(text.split())), text


def dense_model(ms, mode):
    ms.set_auto_parallel_context(parallel_mode=mode, device_num=2)
    net, rows = ms.nn.Dense(4, 4, has_bias=False), np.ones((3, 2, 4), np.float32)
    net.matmul.shard(((1, 1), (2, 1)))
    optimizer = ms.nn.SGD(net.trainable_params())
    return net, optimizer, ms.Model(net, ms.nn.MSELoss(), optimizer), (rows, rows)


def test_one_process_for_all_ranks_refuses_to_write_slices_at_the_first_step(ms, tmp_path):
    net, optimizer, model, rows = dense_model(ms, "semi_auto_parallel")
    config = ms.train.CheckpointConfig(100, integrated_save=False)
    saving = ms.train.ModelCheckpoint("net", tmp_path, config)
    with pytest.raises(sp.Unsupported, match=r"integrated_save=False .* 'weight'"):
        model.train(1, ms.dataset.NumpySlicesDataset(rows), saving)
    assert optimizer.global_step.tolist() == [1]
    with pytest.raises(sp.Unsupported, match="stands for all ranks"):
        ms.save_checkpoint(net, tmp_path / "net", integrated_save=False)
    assert not list(tmp_path.iterdir())


def test_parameters_that_no_rank_splits_are_written_whole(ms, tmp_path):
    net, _, model, rows = dense_model(ms, "data_parallel")
    with pytest.warns(UserWarning, match="Strategies are ignored"):
        model.train(1, ms.dataset.NumpySlicesDataset(rows))
    ms.save_checkpoint(net, tmp_path / "net", integrated_save=False)
    assert read(tmp_path / "net")["weight"].tolist() == net.weight.tolist()


@pytest.mark.parametrize(
    ("options", "names"), [("", ["0.w", "1.w"]), ("pipeline_stages=2", ["1.w"])]
)
def test_a_network_has_slices_once_the_model_around_it_is_planned(run, options, names):
    source = """
ms.save_checkpoint(net, f"before{rank}", False)
step(*batch)
ms.save_checkpoint(net, f"rank{rank}", False)
again, _, resumed = parts(scale=0)
ms.Model(resumed).infer_train_layout(ms.dataset.NumpySlicesDataset((x[None], y[None])))
assert ms.load_param_into_net(again, ms.load_checkpoint(f"rank{rank}")) == ([], [])
for ours, theirs in zip(again.get_parameters(), net.get_parameters(), strict=True):
    np.testing.assert_array_equal(ours.asnumpy(), theirs.asnumpy())
"""
    status, text = run(source, options)
    assert status == 0, text
    assert (list(read("rank3")), read("rank3")["1.w"].shape) == (names, (4, 8))
    assert read("before3")["1.w"].shape == (8, 8)
