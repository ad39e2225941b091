"""A MindSpore script that tells its ranks apart gets a process for each."""

import re

import numpy as np
import pytest

import simparallel as sp
from simparallel.cli import main
from simparallel.testing.watch import Watch

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
W = np.eye(4, dtype=np.float32) / 2
SCRIPT = """
import numpy as np
from mindspore import Tensor, context, nn, ops
from mindspore.communication import get_rank, init
init()
rank = get_rank()
context.set_auto_parallel_context(device_num=4, {options})
x, y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
w, rows, activation = np.eye(4, dtype=np.float32) / 2, slice(rank, None, 4), None
{change}
net = nn.Dense(4, 4, Tensor(w), has_bias=False, activation=activation)
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params(), 0.5))
step.set_auto_parallel()
for _ in range(2):
    loss = step(Tensor(x[rows]), Tensor(y[rows]))
print("result", rank, float(loss), *net.weight.asnumpy().ravel())
"""
DATA = "parallel_mode='data_parallel', gradients_mean=True"
SEMI = "parallel_mode='semi_auto_parallel'"


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags):
        (tmp_path / "train.py").write_text(source)
        return main(["run", *flags, "train.py"]), "".join(capsys.readouterr())

    return run


def results(text):
    return np.array([line.split() for line in re.findall(r"result \d (.*)", text)], float)


def descended(steps, rate):
    w = W.astype(float)
    for _ in range(steps):
        w -= rate * 2 * (X @ w.T - Y).T @ X / Y.size
    return w


@pytest.mark.parametrize(
    ("options", "change", "rate", "own_loss"),
    [
        (DATA, "", 0.5, True),
        ("parallel_mode='data_parallel'", "", 2.0, True),
        (f"{DATA}, parameter_broadcast=True", "w += rank", 0.5, True),
        (SEMI, "", 0.5, False),
        (f"{SEMI}, full_batch=True", "rows = slice(None)", 0.5, False),
        (f"{SEMI}, dataset_strategy=((2, 1), (2, 1))", "rows = slice(rank % 2, 8, 2)", 0.5, False),
    ],
)
def test_ranks_that_share_out_the_rows_end_with_the_weights_of_the_whole_batch(
    run, options, change, rate, own_loss
):
    status, text = run(SCRIPT.format(options=options, change=change))
    assert (status, text.count("checked on 4 ranks")) == (0, 1)
    found, errors = results(text), (X @ descended(1, rate).T - Y) ** 2
    losses = [errors[rank::4].mean() if own_loss else errors.mean() for rank in range(4)]
    np.testing.assert_allclose(found[:, 0], losses, rtol=1e-5)
    np.testing.assert_allclose(found[:, 1:], [descended(2, rate).ravel()] * 4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        (DATA, "w += rank == 2", "begin with unequal weights: 'weight' on rank 2"),
        (SEMI, "w += rank == 2", "copies of 'weight' are unequal: that of rank 2"),
        (f"{SEMI}, full_batch=True", "", "copies of input 0 are unequal: that of ranks 1-3"),
        (DATA, "nn.TrainOneStepCell.grad_reducer = lambda _, x: x", "end with unequal weights"),
        (DATA, "activation = 'tanh' if rank == 3 else None", "Ranks 0 and 3 disagree"),
        (SEMI, "activation = 'tanh' if rank == 3 else None", "that of rank 3 is not rank 0's"),
        (SEMI, "rows = slice(4) if rank == 1 else rows", "Ranks 0 and 1 disagree"),
        (SEMI, "if rank == 1: raise SystemExit", "rank 1 returned without calling it"),
        (SEMI, "1 / (rank - 2)", "Rank 2 raised"),
    ],
)
def test_ranks_that_do_not_train_one_model_are_named(run, options, change, message):
    status, text = run(SCRIPT.format(options=options, change=change), "--ranks", "4")
    assert status == 1
    assert message in text


def test_a_rank_gets_its_own_rows_of_a_prediction(run):
    source = SCRIPT.format(options=SEMI, change="").partition("step =")[0]
    source += "print('result', rank, *net.set_auto_parallel()(Tensor(x[rows])).asnumpy().ravel())"
    expected = [(X @ W.T)[rank::4].ravel() for rank in range(4)]
    np.testing.assert_allclose(results(run(source)[1]), expected, rtol=1e-6)


def test_hand_written_collectives_run_but_are_not_called_checked(run):
    source = """
import os
import numpy as np
from mindspore import Tensor, float32, nn, ops
rank = int(os.environ["RANK_ID"])
class Net(nn.Cell):
    def construct(self, x):
        other = [1 - rank]
        swap = ops.NeighborExchange(other, other, ([2, 2],), ([2, 2],), float32)
        return (ops.AllReduce()(x), ops.AllGather()(x), ops.ReduceScatter()(x),
                ops.AlltoAll(2, 1, 0)(x), ops.Broadcast(1)((x,))[0], swap((x,))[0])
x = Tensor(np.float32([[1, 2], [3, 4]]) * 10**rank)
found = [*Net()(x), ops.GradOperation()(lambda x: ops.AllReduce()(x * x))(x)]
print("result", rank, *np.concatenate([y.asnumpy().ravel() for y in found]))
"""
    status, text = run(source, "--ranks", "2")
    a, b = [1, 2, 3, 4], [10, 20, 30, 40]
    shared = [11, 22, 33, 44, *a, *b]
    assert results(text).tolist() == [
        [*shared, 11, 22, 1, 3, 10, 30, *b, *b, 4, 8, 12, 16],
        [*shared, 33, 44, 2, 4, 20, 40, *b, *a, 40, 80, 120, 160],
    ]
    assert (status, text.count("no unsharded run")) == (3, 1)


def test_finding_the_number_of_ranks_prints_and_writes_nothing(run, tmp_path):
    (tmp_path / "log").write_text("old ")
    before = """
import os
print("hello")
os.makedirs("out", exist_ok=True)
open("out/note", "w").write("x")
with open("log", "a") as log:
    log.write("new ")
"""
    status, text = run(before + SCRIPT.format(options=SEMI, change=""))
    assert (status, text.count("hello")) == (0, 4)
    assert (tmp_path / "log").read_text() == "old " + "new " * 4


def test_a_script_that_never_asks_for_its_rank_runs_once_on_the_ranks_given(run):
    source = SCRIPT.format(options=SEMI, change="").replace("get_rank()", "0")
    source = source.replace("get_rank, ", "")
    status, text = run(source.replace("device_num=4,", ""), "--ranks", "64")
    assert (status, len(results(text))) == (0, 1)
    assert "checked on 64 ranks" in text
    assert (
        "device_num is set to 4, but the script was started on 8" in run(source, "--ranks", "8")[1]
    )


@pytest.mark.parametrize(
    "source",
    [
        SCRIPT.format(options=SEMI, change="while rank == 1: pass"),
        "import mindspore\nwhile 1: pass",
    ],
    ids=["on processes", "once"],
)
def test_a_rank_that_spins_meets_the_time_limit(run, source):
    status, text = run(source, "--ranks", "4", "--timeout", "0.5")
    assert status == 1
    assert "reached the time limit" in text


def test_one_process_that_asks_for_its_rank_is_not_called_checked():
    sp.context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    with Watch() as watch:
        sp.nn.Dense(4, 4).set_auto_parallel()(sp.Tensor(X[sp.communication.get_rank() :: 4]))
    assert watch.summary()["verdict"] == "none"
    with pytest.warns(UserWarning, match="every rank will be given its data"):
        sp.communication.get_rank()


def test_tokens_reach_their_experts_by_an_uneven_all_to_all_and_so_do_gradients(run):
    source = """
import mindspore as ms
from mindspore.communication.comm_func import all_to_all_single_with_output_shape as exchange
from mindspore.mint import distributed, zeros
rank = distributed.get_rank()
x, sent = ms.Tensor([[1.0], [2.0], [3.0]]) * 10**rank, ms.Tensor([[1, 2], [3, 0]][rank])
coming = zeros(2, dtype=ms.int64)
distributed.all_to_all_single(coming, sent)
def expert(x):
    rows = exchange((int(coming.sum()), 1), x, coming.tolist(), sent.tolist())[0]
    return rows * (rank + 2)
y, dx = ms.value_and_grad(expert)(x)
total = y.sum()
distributed.all_reduce(total)
print("result", rank, len(y), y.sum(), total, *dx.flatten().tolist())
"""
    found = results(run(source, "--ranks", "2")[1])
    assert found.tolist() == [[4, 122, 137, 2, 3, 3], [2, 15, 137, 2, 2, 2]]
