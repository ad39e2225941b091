import ml_dtypes
import numpy as np
import pytest

import simparallel as sp
from simparallel import Parameter, Tensor, nn, ops

MESH = sp.Mesh(dp=2, tp=2)
LINE = sp.Mesh(x=3)


def normal(*shape, dtype=float):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def row_parallel(function, x, w, ranks=8, **options):
    mesh = sp.Mesh(tp=ranks)
    layouts = [mesh.layout(None, "tp"), mesh.layout("tp", None)]
    return sp.check_spmd(
        np.matmul, function, x, w, in_layouts=layouts, out_layouts=[None], **options
    )


@pytest.mark.parametrize("scale", [1e-4, 1, 30])
@pytest.mark.parametrize(
    ("dtype", "error"),
    [(np.float64, 1e-9), (np.float32, 1e-3), (np.float16, 0.1), (ml_dtypes.bfloat16, 0.3)],
)
def test_the_tolerance_follows_the_datas_scale_and_dtype(dtype, error, scale):
    x, w = (scale * normal(16, 256)).astype(dtype), normal(256, 16, dtype=dtype)

    def layer(factor):
        def rank(comm, x, w):
            product = factor * (x.astype(np.result_type(x, "f4")) @ w)
            return comm.all_reduce(product.astype(dtype))

        return row_parallel(rank, x, w, precision="native")

    assert layer(1).worst_error < error
    with pytest.raises(sp.Mismatch):
        layer(1 + error)


def test_a_result_that_is_only_rounding_noise_raises_no_false_alarm():
    def centred(x, mean):
        return x - mean(x), mean(x - mean(x))

    report = sp.check_spmd(
        lambda x: centred(x, np.mean),
        lambda comm, x: centred(x, lambda v: comm.all_reduce(v.sum()) / 300),
        normal(300, dtype=np.float32),
        in_layouts=[LINE.layout("x")],
        out_layouts=[LINE.layout("x"), None],
        precision="native",
    )
    assert report.compared == 2


@pytest.mark.parametrize(
    ("x", "unit"),
    [(np.arange(1.0, 7), 1), (np.array([1, 2, 4.5]), 1e-12), (np.float32([1e5 + 0.5, 2, 3]), 1)],
    ids=["plain", "tiny steps", "beside a large input"],
)
def test_a_jump_in_the_reference_does_not_widen_the_tolerance(x, unit):
    layouts = {"in_layouts": [LINE.layout("x")], "out_layouts": [LINE.layout("x")]}
    with pytest.raises(sp.Mismatch):
        sp.check_spmd(
            lambda x: unit * np.floor(x),
            lambda _, x: unit * (np.ceil(x) - 1),
            x,
            precision="native",
            **layouts,
        )


@pytest.mark.parametrize("factor", [lambda rank: 3, lambda rank: rank], ids=["all", "not the last"])
def test_a_buffer_that_every_side_fills_hides_no_fault(factor):
    out = np.empty(3)
    with pytest.raises(sp.Mismatch):
        sp.check_spmd(
            lambda x: np.multiply(x, 2, out),
            lambda comm, x: np.multiply(x, factor(comm.rank), out),
            normal(3),
            in_layouts=[LINE.layout(None)],
            out_layouts=[None],
        )


def check_pair(factor):
    def pair(x):
        return x, x * factor

    layout = LINE.layout("x")
    return sp.check_spmd(
        pair, lambda _, x: pair(x), normal(3), in_layouts=layout, out_layouts=[layout] * 2
    )


def test_the_report_names_a_result_that_is_zero_on_both_sides():
    assert check_pair(0).unproven == ("output 1",)


def test_a_result_that_is_nan_on_both_sides_was_not_checked():
    with pytest.raises(sp.Inconclusive, match="Output 1 is NaN in the reference too"):
        check_pair(np.nan)


def test_work_done_in_float32_is_pointed_out():
    def layer(comm, x, w):
        return comm.all_reduce((x @ w).astype("f4")).astype("f8")

    with pytest.raises(sp.Mismatch, match="as close as float32 allows"):
        row_parallel(layer, normal(4, 8), normal(8, 4))


def test_sixteen_bits_on_many_ranks_are_inconclusive():
    x, w = np.abs(normal(2, 64, dtype=ml_dtypes.bfloat16)), np.abs(normal(64, 2))

    def layer(comm, x, w):
        return comm.all_reduce(x.astype("f4") @ w).astype(x.dtype)

    with pytest.raises(sp.Inconclusive, match="could hide one rank's share") as raised:
        row_parallel(layer, x, w, ranks=64, precision="native")
    report = raised.value.report
    assert (bool(report), report.verdict) == (False, "inconclusive")


def test_zeros_prove_nothing():
    with pytest.raises(sp.Inconclusive, match="Every output"):
        row_parallel(lambda c, x, w: x @ w, np.zeros((2, 8)), normal(8, 2), randomize=False)
    with pytest.raises(sp.Inconclusive, match="Every gradient"):
        sp.check_spmd(
            ops.stop_gradient,
            lambda _, x: ops.stop_gradient(x),
            Tensor(normal(3)),
            in_layouts=[LINE.layout("x")],
            out_layouts=[LINE.layout("x")],
        )


def test_the_report_lists_the_collectives_and_what_was_replaced():
    report = row_parallel(lambda c, x, w: c.all_reduce(x @ w, "tp"), np.ones((2, 8)), normal(8, 3))
    assert [(e.kind, e.groups, e.bytes) for e in report.trace] == [
        ("all_reduce", (tuple(range(8)),), 2 * 7 * 6 * 8)
    ]
    assert report.randomized == ("input 0",)


def test_ranks_may_write_to_their_inputs_and_the_callers_stay_unchanged():
    x = normal(3)

    def double(x):
        x *= 2
        return x

    assert sp.check_spmd(
        double, lambda _, x: double(x), x, in_layouts=[None], out_layouts=[None], mesh=LINE
    )
    assert np.array_equal(x, normal(3))


ROWS, COLUMNS, WHOLE = LINE.layout("x", None), LINE.layout(None, "x"), LINE.layout(None, None)
TERMS = LINE.layout(None, None, partial="x")
UNEVEN = LINE.layout("x", None, sizes={0: (1, 3, 2)})
DIFFERENTIABLE = {
    "sum": (ops.identity, lambda c, x: c.all_reduce(x), TERMS, WHOLE),
    "mean": (
        lambda x: x.mean(0, True),
        lambda c, x: c.all_reduce(x.mean(0, True), op="mean"),
        ROWS,
        WHOLE,
    ),
    "max": (
        lambda x: x.max(0, True),
        lambda c, x: c.all_reduce(x.max(0, True), op="max"),
        ROWS,
        WHOLE,
    ),
    "prod": (
        lambda x: x[:2] * x[2:4] * x[4:],
        lambda c, x: c.all_reduce(x, op="prod"),
        ROWS,
        WHOLE,
    ),
    "gather": (ops.identity, lambda c, x: c.all_gather(x, dim=1), COLUMNS, WHOLE),
    "uneven gather": (ops.identity, lambda c, x: c.all_gather(x, uneven=True), UNEVEN, WHOLE),
    "scatter": (ops.identity, lambda c, x: c.reduce_scatter(x, sizes=(1, 3, 2)), TERMS, UNEVEN),
    "scatter of minima": (
        lambda x: x.reshape(3, 2, 6).min(0),
        lambda c, x: c.reduce_scatter(x, "x", 1, "min"),
        ROWS,
        COLUMNS,
    ),
    "all_to_all": (
        ops.identity,
        lambda c, x: c.all_to_all(x, "x", 1, 0, uneven=True),
        UNEVEN,
        COLUMNS,
    ),
    "all_to_all in place": (
        lambda x: x.reshape(6, 3, 3, 1).transpose(0, 2, 1, 3).reshape(6, 9),
        lambda c, x: c.all_to_all(x, "x", 1, 1),
        COLUMNS,
        COLUMNS,
    ),
    "broadcast": (lambda x: x[2:4], lambda c, x: c.broadcast(x, root=1), ROWS, WHOLE),
    "sum_gradient": (ops.identity, lambda c, x: c.sum_gradient(x)[2 * c.rank :][:2], WHOLE, ROWS),
    "shift": (
        lambda x: ops.Concat(0)((x[4:], x[:4])),
        lambda c, x: c.send(x, (c.rank + 1) % 3, wait=False) or c.recv((c.rank - 1) % 3),
        ROWS,
        ROWS,
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_flow_through_each_collective(name):
    whole, local, source, target = DIFFERENTIABLE[name]
    x = Tensor(normal(6, 9 if "place" in name else 6))
    report = sp.check_spmd(
        lambda x: ops.tanh(whole(x)),
        lambda comm, x: ops.tanh(local(comm, x)),
        x,
        in_layouts=[source],
        out_layouts=[target],
    )
    assert (report.verdict, report.compared) == ("checked", 2)


def mlp(x, w1, w2):
    return ops.tanh(x @ w1) @ w2


def train(optimizer, sync, **options):
    return sp.check_spmd(
        mlp,
        lambda comm, x, w1, w2: comm.all_reduce(mlp(comm.sum_gradient(x, "tp"), w1, w2), "tp"),
        Tensor(normal(4, 6), sp.float32),
        Parameter(Tensor(normal(6, 8), sp.float32), "w1"),
        Parameter(Tensor(normal(8, 6), sp.float32), "w2"),
        in_layouts=[MESH.layout("dp", None), MESH.layout(None, "tp"), MESH.layout("tp", None)],
        out_layouts=[MESH.layout("dp", None)],
        optimizer=optimizer,
        sync=sync,
        steps=3,
        **options,
    )


def sum_over_dp(comm, gradients):
    return gradients | {name: comm.all_reduce(gradients[name], "dp") for name in ("w1", "w2")}


@pytest.mark.parametrize("precision", ["float64", "native"])
@pytest.mark.parametrize("optimizer", [lambda p: nn.Momentum(p, 0.1, 0.9), nn.Adam])
def test_a_training_run_agrees_step_after_step(optimizer, precision):
    report = train(optimizer, sum_over_dp, precision=precision)
    assert (report.verdict, report.steps) == ("checked", 3)
    assert report.compared >= 3 * (1 + 3 + 4)
    assert {event.phase for event in report.trace} == {"forward", "backward"}


def test_an_optimizer_that_takes_norms_of_shards_is_caught_in_its_update():
    with pytest.raises(sp.Mismatch, match="The new value of w1 at step 1") as raised:
        train(lambda params: nn.Lamb(params, 0.1), sum_over_dp)
    assert (raised.value.phase, raised.value.step) == ("update", 1)


@pytest.mark.parametrize("width", [1, 64])
def test_a_gradient_that_cancels_may_be_noise_and_no_more(width):
    def check(leak, seed):
        def centred(comm, x, b):
            y = x + comm.sum_gradient(b)
            y = y - comm.sum_gradient(comm.all_reduce(y.mean(0, True), op="mean"))
            return y + leak * (b - ops.stop_gradient(b))

        return sp.check_spmd(
            lambda x, b: x + b - (x + b).mean(0, True),
            centred,
            *(Tensor(normal(6, width)), Parameter(normal(width), "b")),
            in_layouts=[ROWS, None],
            out_layouts=[ROWS],
            seed=seed,
        )

    assert all(check(0, seed).unproven == ("the gradient of b",) for seed in range(8))
    with pytest.raises(sp.Mismatch, match="gradient of b"):
        check(1e-8, 0)


def test_noise_that_adam_magnifies_is_not_called_a_fault():
    def centred(comm, x, b):  # the bias cancels, so its gradient is zero
        y = x + comm.sum_gradient(b)
        return y - comm.sum_gradient(comm.all_reduce(y.mean(0, True), op="mean"))

    def check(precision):
        return sp.check_spmd(
            lambda x, b: x + b - (x + b).mean(0, True),
            centred,
            Tensor(normal(6, 64), sp.float32),
            Parameter(Tensor(normal(64), sp.float32), "b"),
            in_layouts=[ROWS, None],
            out_layouts=[ROWS],
            optimizer=nn.Adam,
            precision=precision,
        )

    assert check("float64")
    with pytest.raises(sp.Inconclusive, match="only rounding noise"):
        check("native")


def test_no_parameter_escapes_the_check():
    x, w = Tensor(normal(3, 3)), Parameter(normal(3, 3), "w")
    with pytest.raises(ValueError, match="'w' is used, but is neither an input"):
        sp.check_spmd(lambda x: x @ w, lambda _, x: x @ w, x, in_layouts=ROWS, out_layouts=ROWS)

    def spoil(comm, x, w):
        ops.assign(w, 2 * w)
        return x

    with pytest.raises(sp.Mismatch, match="The new value of w differs"):
        sp.check_spmd(lambda x, w: x, spoil, x, w, in_layouts=[ROWS, None], out_layouts=ROWS)


def test_a_cast_inside_both_sides_sets_the_native_tolerance():
    def product(x, w):
        return (x.astype(sp.float16) @ w.astype(sp.float16)).astype(sp.float32)

    assert sp.check_spmd(
        product,
        lambda comm, x, w: comm.all_reduce(product(x, w)),
        *(Tensor(normal(4, 6), sp.float32), Tensor(normal(6, 4), sp.float32)),
        in_layouts=[COLUMNS, ROWS],
        out_layouts=[None],
        precision="native",
    )


def test_an_injected_fault_reaches_a_ranks_collectives():
    with sp.inject_fault("drop"), pytest.raises(sp.Mismatch):
        row_parallel(lambda comm, x, w: comm.all_reduce(x @ w), normal(2, 8), normal(8, 3))


def test_a_pipeline_sends_activations_forward_and_gradients_back():
    first, second = (sp.Mesh(s=1, ranks=[rank]).layout(None, None) for rank in (0, 1))

    def stage(comm, x, w1, w2):
        return comm.recv(0) @ w2 if comm.rank else comm.send(ops.tanh(x @ w1), 1)

    report = sp.check_spmd(
        mlp,
        stage,
        *(normal(2, 3), Parameter(normal(3, 4)), Parameter(normal(4, 2))),
        in_layouts=[first, first, second],
        out_layouts=[second],
        mesh=sp.Mesh(stage=2),
        optimizer=nn.Adam,
        steps=2,
    )
    assert [(e.phase, e.groups) for e in report.trace[:2]] == [
        ("forward", ((0, 1),)),
        ("backward", ((1, 0),)),
    ]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"in_layouts": [ROWS, ROWS]}, ValueError, "1 inputs, but in_layouts has 2"),
        ({"out_layouts": [ROWS, ROWS]}, ValueError, "1 outputs, but out_layouts has 2"),
        ({"in_layouts": ["x"]}, TypeError, "must be a Layout"),
        ({"in_layouts": [LINE.layout("x")]}, ValueError, "does not fit input 0"),
        ({"out_layouts": [LINE.layout("x")]}, ValueError, "does not fit the output"),
        (
            {"out_layouts": [COLUMNS]},
            sp.Mismatch,
            r"wrong shape on ranks 0-2: rank 0 holds \(1, 3\)",
        ),
        ({"in_layouts": [None], "out_layouts": [None]}, ValueError, "mesh= must be given"),
        ({"mesh": sp.Mesh(x=2)}, ValueError, "uses rank 2"),
        ({"in_layouts": {"x": ROWS}}, TypeError, "order of the inputs"),
        ({"function": np.tanh}, TypeError, "takes comm first"),
        ({"steps": 2}, ValueError, "are for Tensors"),
        ({"optimizer": nn.Adam}, ValueError, "needs Parameters"),
        ({"param_layouts": {"w": ROWS}}, ValueError, "names 'w'"),
        ({"bus": "nccl"}, ValueError, "bus must be one of"),
        ({"function": lambda _, x: (x, x)}, sp.Mismatch, r"returns the outputs \[0, 1\]"),
        ({"function": lambda _, x: x.astype("f4")}, sp.Mismatch, "The output is float32, but"),
        ({"function": lambda _, x: None}, sp.Mismatch, r"should return \[0\]"),
    ],
)
def test_a_bad_call_is_named(change, error, message):
    options = {"function": lambda _, x: x, "in_layouts": [ROWS], "out_layouts": [ROWS]} | change
    with pytest.raises(error, match=message):
        sp.check_spmd(np.copy, options.pop("function"), normal(3, 3), **options)
