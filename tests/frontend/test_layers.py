"""Layers against their formulas in NumPy."""

import numpy as np
import pytest
from scipy import special

import simparallel as sp
from simparallel import Tensor, context, nn
from simparallel.frontend.nn.layers import Conv2dTranspose

RNG = np.random.default_rng(0)
X = 4 * RNG.standard_normal((8, 6))
TABLE = RNG.standard_normal((16, 32))
IDS = RNG.integers(0, 16, (8, 4)).astype(np.int32)

ACTIVATIONS = {
    "elu": np.where(X > 0, X, np.expm1(X)),
    "gelu": X / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3))),
    "hsigmoid": np.clip(X / 6 + 0.5, 0, 1),
    "hswish": X * np.clip(X / 6 + 0.5, 0, 1),
    "leakyrelu": np.where(X > 0, X, 0.2 * X),
    "logsoftmax": special.log_softmax(X, -1),
    "relu": np.maximum(X, 0),
    "relu6": np.clip(X, 0, 6),
    "sigmoid": special.expit(X),
    "softmax": special.softmax(X, -1),
    "tanh": np.tanh(X),
}


def output(net, *inputs):
    return sp.simulate(net, *inputs, devices=4).output.full()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_by_name_follows_its_formula(name):
    np.testing.assert_allclose(output(nn.get_activation(name), X), ACTIVATIONS[name], atol=1e-12)


def test_activations_honour_their_arguments():
    np.testing.assert_allclose(output(nn.GELU(False), X), X * special.ndtr(X), atol=1e-12)
    np.testing.assert_allclose(output(nn.LeakyReLU(3.0), X), np.where(X > 0, X, 3 * X))
    np.testing.assert_allclose(nn.Softmax(0)(Tensor(X)).asnumpy(), special.softmax(X, 0))
    with pytest.raises(sp.Unsupported, match="'swirl'"):
        nn.Dense(2, 2, activation="swirl")


@pytest.mark.parametrize("use_one_hot", [False, True])
def test_an_embedding_takes_rows_and_zeroes_its_padding(use_one_hot):
    net = nn.Embedding(16, 32, use_one_hot, Tensor(TABLE), padding_idx=int(IDS[0, 0]))
    expected = TABLE[IDS] * (IDS[0, 0] != IDS)[..., None]
    np.testing.assert_array_equal(output(net, IDS), expected)


SLICES = {"batch_slice": (1, 1), "table_row_slice": (4, 1), "table_column_slice": (1, 4)}


@pytest.mark.parametrize("target", ["CPU", "DEVICE"])
@pytest.mark.parametrize("mode", SLICES)
def test_a_lookup_splits_its_table_as_its_mode_says(mode, target):
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    run = sp.simulate(nn.EmbeddingLookup(16, 32, Tensor(TABLE), target, mode, max_norm=5.5), IDS)
    norms = np.linalg.norm(TABLE, axis=1, keepdims=True)
    np.testing.assert_allclose(run.output.full(), (TABLE * np.minimum(1, 5.5 / norms))[IDS])
    assert run.params["embedding_table"].layout.splits == SLICES[mode]


@pytest.mark.parametrize("operator", ["SUM", "MEAN", "MAX"])
@pytest.mark.parametrize("mode", SLICES)
def test_a_multi_field_lookup_merges_each_samples_rows_by_field(mode, operator):
    rng = np.random.default_rng(1)
    weights = rng.standard_normal(IDS.shape) * (rng.random(IDS.shape) < 0.7)
    fields = rng.integers(0, 3, IDS.shape).astype(np.int32)
    expected = np.zeros((8, 3, 32))
    for sample, field in np.ndindex(8, 3):
        taken = (fields[sample] == field) & (weights[sample] != 0)
        rows = TABLE[IDS[sample, taken]] * weights[sample, taken, None]
        if taken.any():
            total = np.abs(weights[sample, taken]).sum()
            merged = {"SUM": rows.sum(0), "MEAN": rows.sum(0) / total, "MAX": rows.max(0)}
            expected[sample, field] = merged[operator]
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    net = nn.MultiFieldEmbeddingLookup(16, 32, 3, Tensor(TABLE), "DEVICE", mode, operator=operator)
    np.testing.assert_allclose(output(net, IDS, weights, fields), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"pad_mode": "valid"}, np.s_[:, :]),
        ({"pad_mode": "same"}, np.s_[:6, :8]),
        ({"pad_mode": "pad", "padding": (1, 0, 0, 2)}, np.s_[1:, :7]),
    ],
)
def test_a_transposed_convolution_stamps_its_kernel_at_every_stride(options, kept):
    rng = np.random.default_rng(2)
    x, weight = rng.standard_normal((4, 2, 3, 4)), rng.standard_normal((2, 5, 3, 3))
    expected = np.zeros((4, 5, 7, 9))
    for i, j in np.ndindex(3, 4):
        stamp = np.tensordot(x[:, :, i, j], weight, 1)
        expected[:, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += stamp
    net = Conv2dTranspose(2, 5, 3, 2, weight_init=Tensor(weight), **options)
    np.testing.assert_allclose(output(net, x), expected[(..., *kept)], atol=1e-12)


def test_bilinear_resizing_keeps_a_ramp_straight():
    ramp = Tensor(np.arange(2.0).reshape(1, 1, 1, 2))
    found = nn.ResizeBilinear()(ramp, scale_factor=2, align_corners=True).asnumpy()
    np.testing.assert_allclose(found[0, 0], [np.linspace(0, 1, 4)] * 2)
    with pytest.raises(ValueError, match="either size or scale_factor"):
        nn.ResizeBilinear()(ramp)


def test_resize_bilinear_takes_half_pixel_centers_first():
    ramp = Tensor(np.array([[[[0.0, 1.0]]]]))
    for centres, row in ((False, [0, 0.5, 1, 1]), (True, [0, 0.25, 0.75, 1])):
        found = nn.ResizeBilinear(centres)(ramp, (1, 4))
        np.testing.assert_allclose(found.asnumpy().ravel(), row)


@pytest.mark.parametrize("limit", [Tensor([300], sp.float16), Tensor(300, "i2"), 300.0])
def test_clip_by_norm_does_not_overflow_in_a_narrow_limit(limit):
    np.testing.assert_allclose(nn.ClipByNorm()(Tensor([300.0, 400.0]), limit).asnumpy(), [180, 240])
    with pytest.raises(TypeError, match="needs floats"):
        nn.ClipByNorm()(Tensor([300, 400]), limit)
