import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import numpy as safetensors

import simparallel as sp
from simparallel import Parameter, nn
from tests.networks import Mlp, megatron, normal

X = normal(8, 16)


class Normed(nn.Cell):
    def __init__(self, body):
        super().__init__()
        self.body, self.norm = body, nn.BatchNorm1d(8)

    def construct(self, x):
        return sp.ops.VirtualLoss()(self.norm(self.body(x)) - 1) + sp.ops.VirtualLoss()(
            self.body(x)
        )


def training(body, devices):
    net = Normed(body)
    optimizer = nn.Momentum(net.trainable_params(), 0.05, 0.9)
    return sp.Simulation(net, X, devices=devices, optimizer=optimizer)


def values(net):
    return {p.name: p.asnumpy().tobytes() for p in net.get_parameters()}


def test_training_resumes_on_other_ranks_with_another_strategy(tmp_path):
    first, second = training(megatron(), 8), training(Mlp(((1, 4), (4, 1))), 4)
    unsharded = training(Mlp(), 1)
    first.step(), first.step()
    sp.save(tmp_path / "state", first)
    sp.load(tmp_path / "state", second)
    resumed = [second.step() for _ in range(2)][-1].params
    expected = [unsharded.step() for _ in range(4)][-1].params
    assert {"moments.body.w1", "norm.moving_variance"} < set(expected) == set(resumed)
    for name, array in expected.items():
        allowed = 1e3 * np.finfo(array.dtype).eps if array.dtype.kind == "f" else 0
        np.testing.assert_allclose(resumed[name].full(), array.full(), allowed, allowed)


def test_a_simulations_checkpoint_loads_into_the_network_alone(tmp_path):
    simulation, net = training(megatron(), 8), Normed(Mlp())
    trained = simulation.step().params["body.w2"].full()
    sp.save(tmp_path / "state", simulation)
    assert "body.w2" in sp.load(tmp_path / "state", net)
    assert (net.body.w2.asnumpy() == trained).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int8, bool])
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_every_dtype_keeps_its_bits(tmp_path, dtype, shape):
    saved, loaded = nn.Cell(), nn.Cell()
    saved.value = Parameter(np.asarray(normal(3, 2)[(0,) * (2 - len(shape))] * 9).astype(dtype))
    loaded.value = Parameter(np.zeros(shape, dtype))
    sp.save(tmp_path / "state", saved)
    sp.load(tmp_path / "state", loaded)
    assert values(loaded) == values(saved)


def test_the_checkpoint_of_version_1_opens():
    net = nn.Dense(2, 2)
    optimizer = nn.Momentum(net.trainable_params(), 0.0, 0.0)
    sp.load(Path(__file__).parent / "fixtures" / "checkpoint_v1.safetensors", net, optimizer)
    assert net.weight.asnumpy().tolist() == [[0.5, 1.0], [2.5, 3.0]]
    assert net.bias.asnumpy().tolist() == [-0.5, -0.5]
    assert optimizer.moments[0].asnumpy().tolist() == [[1.0, 2.0], [1.0, 2.0]]


@pytest.mark.parametrize("name", ["weights.npz", "weights.safetensors"])
def test_plain_weights_load_by_name(tmp_path, name):
    weights, net = {"w2": np.ones((32, 8), np.float32), "other": np.ones(1)}, Mlp()
    if name.endswith("npz"):
        np.savez(tmp_path / name, **weights)
    else:
        safetensors.save_file(weights, tmp_path / name)
    with pytest.raises(ValueError, match=r"lacks 'w1'.*'other'.*strict=False"):
        sp.load(tmp_path / name, net)
    assert sp.load(tmp_path / name, net, strict=False) == ["w2"]
    assert net.w2.dtype == np.float64
    assert (net.w2.asnumpy() == 1).all()


def good(path):
    net = Mlp()
    net.w1.set_data(np.zeros((16, 32)))
    sp.save(path, net)
    return path.read_bytes()


def npz(path, w2):
    with path.open("wb") as file:
        np.savez(file, w1=np.zeros((16, 32)), w2=w2)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda path: b"", "truncated"),
        (lambda path: good(path)[:20], "truncated"),
        (lambda path: good(path)[:-1], "truncated"),
        (lambda path: good(path)[:-4] + b"\0\0\0\0", "'w2' does not match its checksum"),
        (lambda path: good(path).replace(b'"version":"1"', b'"version":"2"'), "format version 2"),
        (lambda path: pickle.dumps({"w1": 1}), "not a safetensors or .npz"),
        (lambda path: npz(path, np.zeros((32, 8)))[:-30], "truncated"),
        (
            lambda path: npz(path, np.zeros((8, 32))),
            r"'w2' is float64\[8, 32\].*float64\[32, 8\] here",
        ),
        (lambda path: npz(path, np.zeros((32, 8), int)), "'w2' is int64"),
        (lambda path: npz(path, np.zeros((32, 8), object)), "file of numbers"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(tmp_path, content, message):
    path, net = tmp_path / "state", Mlp()
    path.write_bytes(content(path))
    simulation = sp.Simulation(net, X, devices=2)
    for holder in (net, simulation):
        with pytest.raises(ValueError, match=message):
            sp.load(path, holder)
    assert values(net) == values(Mlp())
    assert (simulation.step().params["w1"].full() == Mlp().w1.asnumpy()).all()


def test_a_process_killed_while_saving_leaves_the_old_file_whole(tmp_path):
    before = good(tmp_path / "state")
    program = """
import resource, signal, sys
import simparallel as sp
net = sp.nn.Dense(1000, 1000)
import safetensors.numpy
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel kills it partway through the write
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
sp.save(sys.argv[1], net)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "state"]).returncode < 0
    assert (tmp_path / "state").read_bytes() == before


def dropping():
    net = nn.SequentialCell(Mlp(), nn.Dropout(0.5))
    return net, nn.Momentum(net.trainable_params(), 0.01, 0.9)


def test_plain_weights_need_no_count_of_draws(tmp_path):
    np.savez(tmp_path / "weights.npz", **{"0.w1": np.ones((16, 32)), "0.w2": np.ones((32, 8))})
    for holder in (dropping()[0], sp.Simulation(dropping()[0], X)):
        assert sp.load(tmp_path / "weights.npz", holder) == ["0.w1", "0.w2"]


def test_weights_that_overflow_their_new_dtype_are_refused(tmp_path):
    net = nn.Cell()
    net.w = Parameter(np.ones(2, np.float16))
    np.savez(tmp_path / "weights.npz", w=np.array([1e6, 2]))
    with pytest.raises(ValueError, match=r"'w'.*float16 cannot hold"):
        sp.load(tmp_path / "weights.npz", net)


@pytest.mark.parametrize(
    ("file", "name", "message"), [("a.npz", "w", "misname"), ("a", "__metadata__", "reserves")]
)
def test_a_file_that_would_not_open_is_not_written(tmp_path, file, name, message):
    net = nn.Cell()
    net.w = Parameter(np.ones(2), name)
    with pytest.raises(ValueError, match=message):
        sp.save(tmp_path / file, net)
    assert not list(tmp_path.iterdir())


class Box:
    def __init__(self, held):
        self.held = held


@pytest.mark.parametrize("hold", [Box, lambda x: Box({"a": [x]}), lambda x: np.array([x], object)])
def test_a_layer_in_an_object_that_is_not_searched_is_not_left_out(tmp_path, hold):
    net, hidden, path = nn.SequentialCell(nn.Dense(2, 2)), nn.Dense(2, 2), tmp_path / "net"
    net.extra = hold(hidden)
    with pytest.raises(sp.Unsupported, match="would lack 'weight', 'bias'"):
        sp.save(path, net)
    assert not path.exists()
    sp.save(path, net, hidden)
    assert len(sp.load(path, net, hidden)) == 4
