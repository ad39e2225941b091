"""`mindspore.dataset`, and checkpoints in MindSpore's files."""

import numpy as np
import pytest

import simparallel as sp

# What MindSpore 2.10.0 writes for the float32 "w" of [[1, 2]] and append_dict={"epoch": 3}.
REAL_CKPT = bytes.fromhex(
    "0a1c0a01771217080108021207466c6f617433321a080000803f000000400a1a0a0565706f636812111205496e7436341a080300000000000000"
)


def column(data):
    return [row[0].tolist() for row in data]


def test_shards_take_every_nth_row_and_start_over_to_be_equal(ms):
    def shard(index, **options):
        return ms.dataset.NumpySlicesDataset(np.arange(10), num_shards=4, shard_id=index, **options)

    assert column(shard(3, shuffle=False)) == [3, 7, 1]
    shuffled = [shard(index) for index in range(4)]
    passes = [[row for data in shuffled for row in column(data)] for _ in range(2)]
    assert [set(rows) for rows in passes] == [set(range(10))] * 2
    assert passes[0] != passes[1]


def test_steps_apply_in_order_and_count_their_rows(ms):
    data = ms.dataset.GeneratorDataset(lambda: ((i, -i) for i in range(7)), ["a", "b"])
    data = data.map(lambda b: (b * 2, b * 3), "b", ["c", "d"]).skip(1).project(["d", "a"])
    assert column(data.batch(4)) == [[-3, -6, -9, -12], [-15, -18]]
    assert [len(x) for x in (data.batch(4), data.batch(4, True), data.repeat(2).take(9))] == [
        2,
        1,
        9,
    ]
    assert next(data.create_dict_iterator(output_numpy=True)) == {"d": -3, "a": 1}
    assert sorted(column(data.shuffle(3))) == [-18, -15, -12, -9, -6, -3]
    with pytest.raises(ValueError, match="no column 'b'"):
        data.map(abs, "b")
    with pytest.raises(sp.Unsupported, match=r"Dataset\.zip"):
        data.zip(data)


def test_a_seed_repeats_the_shuffle(ms):
    def order():
        ms.set_seed(1)
        return column(ms.dataset.NumpySlicesDataset(np.arange(20)))

    assert order() == order() != list(range(20))


def test_mnist_is_read_and_transformed(ms, tmp_path):
    images = np.arange(2 * 28 * 28).astype(np.uint8).reshape(2, 28, 28)
    header = b"\0\0\x08\x03\0\0\0\x02\0\0\0\x1c\0\0\0\x1c"
    (tmp_path / "train-images-idx3-ubyte").write_bytes(header + images.tobytes())
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x02\x07\x03")
    vision = ms.dataset.vision
    steps = [vision.Rescale(1 / 255, 0), vision.Normalize((0.5,), (0.25,)), vision.HWC2CHW()]
    data = ms.dataset.MnistDataset(str(tmp_path), shuffle=False).map(steps, "image")
    ((x, y),) = data.map(ms.dataset.transforms.TypeCast(ms.int32), "label").batch(2)
    np.testing.assert_allclose(x.asnumpy(), (images[:, None] / 255 - 0.5) * 4, atol=1e-6)
    assert (y.tolist(), y.dtype, x.dtype) == ([7, 3], np.int32, np.float32)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(header + b"\0")
    with pytest.raises(ValueError, match="no IDX file"):
        ms.dataset.MnistDataset(str(tmp_path))


def test_a_ckpt_file_is_read_and_written_as_mindspore_has_it(ms, tmp_path):
    (path := tmp_path / "net.ckpt").write_bytes(REAL_CKPT)
    found = ms.load_checkpoint(path)
    assert {name: x.tolist() for name, x in found.items()} == {"w": [[1, 2]], "epoch": 3}
    ms.save_checkpoint({"w": found["w"]}, tmp_path / "again", append_dict={"epoch": 3})
    assert (tmp_path / "again.ckpt").read_bytes() == REAL_CKPT
    path.write_bytes(REAL_CKPT[:-3])
    with pytest.raises(ValueError, match="is damaged"):
        ms.load_checkpoint(path)


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_a_network_gets_its_weights_back_or_none_of_them(ms, tmp_path, format):
    saved, other, wider = ms.nn.Dense(2, 3), ms.nn.Dense(2, 3), ms.nn.Dense(4, 3)
    ms.save_checkpoint(saved, tmp_path / "net", format=format)
    found = ms.load_checkpoint(tmp_path / "net", format=format)
    assert ms.load_param_into_net(other, found) == ([], [])
    assert other.weight.tolist() == saved.weight.tolist()
    before = wider.bias.tolist()
    with pytest.raises(RuntimeError, match=r"shape=\(3, 4\)"):
        ms.load_param_into_net(wider, found)
    assert wider.bias.tolist() == before


def test_model_checkpoint_keeps_the_last_files_and_spares_an_earlier_runs(ms, tmp_path):
    net, rows = ms.nn.Dense(2, 2), np.ones((3, 1, 2), np.float32)
    model = ms.Model(net, ms.nn.MSELoss(), ms.nn.SGD(net.trainable_params()))
    for _ in range(2):
        config = ms.train.CheckpointConfig(2, keep_checkpoint_max=2)
        saving = ms.train.ModelCheckpoint("net", tmp_path, config)
        model.train(3, ms.dataset.NumpySlicesDataset((rows, rows)), saving)
    names = ["net-3_2", "net-3_3", "net_1-3_2", "net_1-3_3"]
    assert sorted(path.stem for path in tmp_path.iterdir()) == names
    assert ms.load_checkpoint(saving.latest_ckpt_file_name)["bias"].tolist() == net.bias.tolist()


def test_counting_a_generators_rows_does_not_use_them_up(ms):
    data = ms.dataset.GeneratorDataset((np.int32(i) for i in range(3)), ["a"])
    assert data.get_dataset_size() == 3
    assert column(data) == [0, 1, 2]


def test_one_hot_refuses_a_negative_label(ms):
    with pytest.raises(ValueError, match="-1 is not one of 3 classes"):
        ms.dataset.transforms.OneHot(3)(np.array(-1))


def test_a_string_is_saved_as_mindspore_saves_it(ms, tmp_path):
    ms.save_checkpoint({}, tmp_path / "a.ckpt", append_dict={"s": "hi"})
    real = "0a160a01731211080012037374721a086800000069000000"
    assert (tmp_path / "a.ckpt").read_bytes().hex() == real
    with pytest.raises(sp.Unsupported, match="'s' is a string"):
        ms.save_checkpoint({}, tmp_path / "a", append_dict={"s": "hi"}, format="safetensors")


@pytest.mark.parametrize(
    "kind, options, expected",
    [
        ("Adam", {}, {"beta1_power": 0.81, "beta2_power": 0.998001}),
        ("SGD", {"momentum": 0.9}, {"stat.p": [[0, 0], [0, 0]]}),
        ("AdaFactor", {}, {"afactor_step": [2], "exp_avg_sq_row_p": [2.5, 12.5]}),
    ],
)
def test_an_optimizers_checkpoint_has_the_state_that_mindspore_resumes_from(
    ms, tmp_path, kind, options, expected
):
    """The names and values are those that MindSpore 2.10 saves."""
    start = np.float32([[1, 2], [3, 4]])
    first, second = [getattr(ms.nn, kind)([ms.Parameter(start, "p")], **options) for _ in "12"]
    for _ in range(2):
        first((ms.Tensor(start),))
    ms.save_checkpoint(first, tmp_path / "a.ckpt")
    saved = ms.load_checkpoint(tmp_path / "a.ckpt")
    for name, values in expected.items():
        np.testing.assert_allclose(saved[name].asnumpy(), np.float32(values), 1e-6, strict=True)
    assert ms.load_param_into_net(second, saved) == ([], [])
    for optimizer in (first, second):
        optimizer((ms.Tensor(start.T),))
    np.testing.assert_array_equal(*[x.parameters[0].asnumpy() for x in (first, second)])
