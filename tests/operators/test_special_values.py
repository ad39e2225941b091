"""What random data never reaches: zeros, ties, infinities, NaN, the tails, and integers."""

import itertools
import math

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops
from simparallel.dtypes import is_float
from simparallel.operators import REGISTRY
from simparallel.operators.pointwise import _Pointwise
from simparallel.testing.cases import primitive

INF, NAN = math.inf, math.nan
SIZES = [
    0.0,
    1e-30,
    1e-9,
    0.1,
    0.5,
    1.0,
    1.5,
    2.0,
    2.5,
    3.0,
    6.0,
    9.5,
    24.9,
    27.0,
    90.0,
    730.0,
    1e9,
    INF,
]
SPECIAL = [*SIZES, *[-size for size in SIZES], NAN]
ELEMENT_WISE = [
    name
    for name, kind in sorted(REGISTRY.items())
    if issubclass(kind, _Pointwise)
    and kind.public
    and name not in ("Select", "MaskedFill")  # these take booleans, and only copy
    and kind.result not in ("integer", "logical")
]


def grid(values, arity, dtype):
    columns = np.array(list(itertools.product(values, repeat=arity)), dtype).T
    return [np.ascontiguousarray(column) for column in columns]


def gradients(net, *inputs, devices=1):
    arrays = [np.array(x, float) for x in inputs]
    run = sp.simulate(net, *arrays, devices=devices, rules="any", input_grads=True)
    return [gradient.full().tolist() for gradient in run.input_grads]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_kernels_agree_with_numpy_on_special_floats(name, dtype):
    arity = REGISTRY[name].arity
    inputs = grid(SPECIAL if arity < 3 else SPECIAL[::4], arity, dtype)
    with np.errstate(all="ignore"):
        # A result beyond the dtype's range is left out: the reference has it, in float64.
        wide = np.abs(REGISTRY[name]().reference(*[x.astype(float) for x in inputs]))
    fits = ~(np.isfinite(wide) & (wide > np.finfo(dtype).max))

    def net(*tensors):
        return primitive(name)(*tensors), tensors[0]

    report = sp.check(
        net,
        *[x[fits] for x in inputs],
        devices=2,
        rules="any",
        precision="native",
        randomize=False,
        input_grads=False,
    )
    assert report.verdict == "checked"


def _truncated(a, b):
    return int(a / b) if b else 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Div", _truncated),
        ("TruncateDiv", _truncated),
        ("FloorDiv", lambda a, b: a // b if b else 0),
        ("FloorMod", lambda a, b: a % b if b else 0),
        ("Mod", lambda a, b: int(math.fmod(a, b)) if b else 0),
        ("Pow", lambda a, b: int(a**b) if a or b >= 0 else 0),
        ("Maximum", max),
    ],
)
def test_integer_arithmetic_is_pythons(name, expected):
    a, b = grid(range(-7, 8), 2, np.int32)
    wanted = list(map(expected, a.tolist(), b.tolist()))
    found = getattr(ops, name)()(a, b)
    assert (found.dtype, found.asnumpy().tolist()) == (np.int32, wanted)
    with np.errstate(all="ignore"):
        assert REGISTRY[name]().reference(a, b).tolist() == wanted


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("DivNoNan", ([1, 0, 6], [0, 0, 3]), [0, 0, 2]),
        ("MulNoNan", ([INF, NAN, 2], [0, 0, 3]), [0, 0, 6]),
        ("Xdivy", ([0, 1, 6], [0, 0, 3]), [0, INF, 2]),
        ("Xlogy", ([0, 1, 2], [0, 0, 1]), [0, -INF, 0]),
        ("Round", ([0.5, 1.5, -2.5],), [0, 2, -2]),
        ("Sigmoid", ([-1e4, 0, 1e4],), [0, 0.5, 1]),
        ("Softplus", ([-1e4, 1e4],), [0, 1e4]),
        ("Maximum", ([NAN, 1], [1, NAN]), [NAN, NAN]),
        ("IsNan", ([NAN, INF, 1],), [1, 0, 0]),
        ("IsInf", ([NAN, -INF, 1],), [0, 1, 0]),
        ("Softmax", ([1e4, -INF, 1e4],), [0.5, 0, 0.5]),
        ("LogSoftmax", ([1e30, -INF, 1e30],), [-math.log(2), -INF, -math.log(2)]),
        ("L2Normalize", ([0, 1e-3],), [0, 0.1]),
    ],
)
def test_documented_values(name, inputs, expected):
    found = getattr(ops, name)()(*[np.array(x, float) for x in inputs])
    np.testing.assert_allclose(found.asnumpy(), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("net", "inputs", "expected"),
    [
        (ops.Maximum(), ([1, 2, 0], [1, 0, 2]), [[1, 1, 0], [0, 0, 1]]),
        (ops.Pow(), ([0, 0, 0, -2], [0, 1, 2, 2]), [[0, 1, 0, -4], [0, 0, 0, 0]]),
        (ops.Abs(), ([-1, 0, 1],), [[-1, 0, 1]]),
        (ops.BesselI1e(), ([0],), [[0.5]]),
        (ops.DivNoNan(), ([1, 4], [0, 2]), [[0, 0.5], [0, -1]]),
        (ops.Cdist(), ([[0, 0]], [[0, 0], [0, 2]]), [[[0, -1]], [[0, 0], [0, 1]]]),
        (lambda x: ops.ReduceMin()(x), ([1, 2, 1],), [[0.5, 0, 0.5]]),
        (lambda x: ops.ArgMinWithValue()(x)[1], ([2, 1, 1],), [[0, 1, 0]]),
        (lambda x: ops.ReduceProd()(x), ([2, 0, 3],), [[0, 6, 0]]),
        (lambda x: ops.ReduceProd()(x), ([0, 2, 0],), [[0, 0, 0]]),
    ],
)
@pytest.mark.parametrize("devices", [1, 3])
def test_gradients_at_zeros_and_ties(net, inputs, expected, devices):
    assert gradients(net, *inputs, devices=devices) == expected


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumprod_has_the_polynomials_gradient_where_there_are_zeros(exclusive, reverse):
    x = [2, 3, 0, 5, 0, 7]
    terms = [range(i + exclusive, 6) if reverse else range(i + 1 - exclusive) for i in range(6)]
    expected = [
        sum(math.prod(x[k] for k in term if k != j) for term in terms if j in term)
        for j in range(6)
    ]
    scan = ops.CumProd(exclusive, reverse).shard(((4,),))
    assert gradients(lambda t: scan(t, 0), x, devices=4) == [expected]


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_the_first_of_a_tie_or_a_nan_wins_on_any_rank(devices):
    x = np.array([[1, 7, 3, 7, 7], [0, 1, 9, NAN, NAN], [-INF] * 5])
    argmax = ops.ArgMaxWithValue(1).shard(((1, devices),))
    index, value = sp.simulate(argmax, x, devices=devices, rules="any").output
    assert index.full().tolist() == [1, 3, 0]
    np.testing.assert_array_equal(value.full(), [7, NAN, -INF])


@pytest.mark.parametrize("devices", [1, 4])
def test_integer_means_and_products_are_exact_when_split(devices):
    x = np.array([[2**31 - 1, 2**31 - 1, 2**31 - 2], [-1, -1, -3]], np.int32)
    mean = ops.ReduceMean().shard(((1, devices),))
    run = sp.simulate(lambda t: mean(t, 1), x, devices=devices, rules="any")
    assert run.output.full().tolist() == [2**31 - 2, -1]
    a, b = (
        np.arange(6, dtype=np.int32).reshape(3, 2),
        np.arange(-6, 6, dtype=np.int32).reshape(4, 3),
    )
    product = ops.MatMul(True, True).shard(((devices, 1), (1, devices)))
    found = sp.simulate(product, a, b, devices=devices, rules="any").output.full()
    assert not is_float(found.dtype)
    assert found.tolist() == (a.T @ b.T).tolist()


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_a_rank_whose_whole_slice_is_masked_adds_nothing(name):
    x = np.array([[0.5, 1.5, -INF, -INF], [-INF, -INF, 3.0, 1.0]])
    op = getattr(ops, name)().shard(((1, 2),))
    assert sp.check(op, x, devices=2, rules="any").verdict == "checked"


@pytest.mark.parametrize("name", ["GeLU", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Mish"])
def test_the_gradient_of_a_gradient_is_its_derivative(name):
    rng = np.random.default_rng(0)
    x, weights, direction = rng.normal(size=(3, 2, 5))
    slope = ops.GradOperation()(lambda t: getattr(ops, name)()(t) * weights)

    def penalty(t):
        return ops.Square()(slope(t)).sum()

    up, down = (float(penalty(sp.Tensor(x + h * direction))) for h in (1e-6, -1e-6))
    claimed = ops.GradOperation()(penalty)(sp.Tensor(x)).asnumpy()
    assert (claimed * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "told"),
    [
        (lambda x: ops.LogicalAnd()(x, x), TypeError, "needs booleans"),
        (lambda x: ops.BitwiseOr()(x, x), TypeError, "needs integers"),
        (lambda x: ops.Neg()(ops.Less()(x, 0)), TypeError, "needs numbers"),
        (lambda x: ops.Select()(x, x, x), TypeError, "condition must hold booleans"),
        (lambda x: ops.Softmax(2)(x), ValueError, "axis 2 is out of range"),
        (lambda x: ops.CumSum()(x, -3), ValueError, "axis -3 is out of range"),
        (lambda x: ops.BatchMatMul()(x, x), ValueError, "at least 3"),
        (lambda x: ops.TensorDot(((0, 0), (0, 1)))(x, x), ValueError, "twice"),
        (lambda x: ops.AddN()([x, x[0]]), ValueError, "2 dimensions"),
        (lambda x: ops.AddN()([]), ValueError, "at least one"),
        (lambda x: ops.SoftShrink(-1), ValueError, "at least 0"),
        (lambda x: ops.ResizeBilinear((2, 2))(x), ValueError, "4 dimensions"),
        (lambda x: ops.KLDivLoss("batchmean"), ValueError, "reduction must be"),
        (lambda x: ops.NLLLoss()(x, np.array([0, 2]), x[0]), ValueError, "label 2 is outside"),
    ],
)
def test_bad_input_is_named(call, error, told):
    with pytest.raises(error, match=told):
        call(np.ones((2, 2)))


def test_a_certain_and_right_probability_has_no_gradient():
    def loss(x, y):
        return ops.BinaryCrossEntropy("sum")(x, y, None)

    assert gradients(loss, [0, 1, 0, 1, 0.5], [0, 1, 1, 0, 1])[0] == [0, 0, -1e12, 1e12, -2]


def test_soft_labels_of_logits_get_a_gradient():
    found = gradients(ops.BCEWithLogitsLoss("sum"), [-2, 3], [0.25, 1], [1, 2], [1, 1])
    np.testing.assert_allclose(found[1], [2, -6])


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("sparse", [False, True])
def test_classes_masked_with_minus_infinity_leave_the_cross_entropy_finite(split, sparse):
    logits = np.array([[0, math.log(3), -INF, -INF]])
    if sparse:
        op, labels = ops.SparseSoftmaxCrossEntropyWithLogits().shard(((1, split), (1,))), [0]
    else:
        op, labels = ops.SoftmaxCrossEntropyWithLogits().shard(((1, split),) * 2), [[1.0, 0, 0, 0]]

    def loss(x):
        found = op(x, np.array(labels))
        return found if sparse else found[0]

    run = sp.simulate(loss, logits, devices=split, rules="any", input_grads=True)
    np.testing.assert_allclose(run.output.full(), math.log(4))
    np.testing.assert_allclose(run.input_grads[0].full(), [[-0.75, 0.75, 0, 0]])
    whole = op._op.reference(logits, np.array(labels))[0]
    np.testing.assert_allclose(whole, math.log(4))
