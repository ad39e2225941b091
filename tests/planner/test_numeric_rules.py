"""MindSpore's refusals and hazards for scans, reductions, losses, resizing and Conv2DTranspose."""

import numpy as np
import pytest

import simparallel as sp
from simparallel import ops

ROWS, IMAGES = [(8, 8)], [(8, 4, 8, 8)]


def data(shapes):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 0.9, shape) for shape in shapes]


def network(op, strategy, *arguments):
    op.shard(strategy)
    return lambda *inputs: op(*inputs, *arguments)


def transposed(kernel, strategy, size=16, **attributes):
    attributes = {"pad_mode": "same", "stride": 2, **attributes}
    op = ops.Conv2DTranspose(4, kernel, **attributes)
    weight = (4, 2 // attributes.get("group", 1), kernel, kernel)
    return network(op, strategy, (8, 2, size, size)), [*IMAGES, weight]


WIDTH, WHOLE = (1, 1, 1, 8), (1, 1, 1, 1)
REFUSED = {
    "Softmax unsplit-axis": (network(ops.Softmax(), ((2, 4),)), ROWS),
    "LogSoftmax unsplit-axis": (network(ops.LogSoftmax((0, 1)), ((2, 1),)), ROWS),
    "L2Normalize unsplit-axis": (network(ops.L2Normalize(), None), ROWS),
    "CumSum unsplit-axis": (network(ops.CumSum(), ((2, 4),), 1), ROWS),
    "Cdist unsplit-axis": (network(ops.Cdist(), ((1, 2), (1, 2))), ROWS * 2),
    "ReLUV2 reluv2-channels": (network(ops.ReLUV2(), ((1, 2, 1, 1),)), IMAGES),
    "HSwish batch-fallback": (network(ops.HSwish(), ((2, 4),)), ROWS),
    "KLDivLoss batch-fallback": (network(ops.KLDivLoss(), ((2, 4), (2, 4))), ROWS * 2),
    "ResizeBilinear resize-height": (
        network(ops.ResizeBilinear((16, 16)), ((1, 1, 2, 1),)),
        IMAGES,
    ),
    "ResizeBilinear C10": (network(ops.ResizeBilinear((4, 4)), ((1, 1, 1, 2),)), IMAGES),
    "ResizeNearestNeighbor resize-corners": (
        network(ops.ResizeNearestNeighbor((16, 16), True), (WIDTH,)),
        IMAGES,
    ),
    "Conv2DTranspose C3": transposed(2, ((1, 2, 1, 1), (2, 1, 1, 1)), group=2),
    "Conv2DTranspose C5": transposed(3, (WIDTH, WHOLE), size=15),
    "Conv2DTranspose transpose-valid": transposed(2, (WIDTH, WHOLE), pad_mode="valid"),
    "Conv2DTranspose C11": transposed(10, (WIDTH, WHOLE)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_mindspore_refuses_what_the_engine_can_run(case):
    net, shapes = REFUSED[case]
    with pytest.raises(sp.StrategyError) as refusal:
        sp.plan(net, *data(shapes), devices=8)
    assert f"{refusal.value.operator} {refusal.value.rule}" == case
    assert sp.check(net, *data(shapes), devices=8, rules="any").verdict == "checked"


def cross_batch(kind, strategy):
    return network(kind().add_prim_attr("cross_batch", True), strategy, ())


@pytest.mark.parametrize(
    ("net", "shapes", "kinds"),
    [
        (network(ops.ArgMaxWithValue(1), ((2, 4),)), ROWS, {"local_index"}),
        (network(ops.ArgMaxWithValue(1), ((8, 1),)), ROWS, set()),
        (network(ops.ReduceMin(), ((2, 4),), 1), ROWS, {"ties"}),
        (cross_batch(ops.ReduceSum, ((2, 4),)), ROWS, {"cross_batch"}),
        (cross_batch(ops.ReduceMean, ((8, 1),)), ROWS, {"cross_batch"}),
        (cross_batch(ops.ReduceMean, ((2, 4),)), ROWS, set()),
        (network(ops.KLDivLoss(), None), ROWS * 2, {"local_loss"}),
        (network(ops.KLDivLoss("none"), None), ROWS * 2, set()),
        (network(ops.Dropout(), None), ROWS, {"random_per_rank"}),
        (network(ops.BatchMatMul(True), None), [(8, 2, 2)] * 2, set()),
        (network(ops.BatchMatMul(True), ((4, 2, 1), (4, 2, 1))), [(8, 2, 2)] * 2, {"transpose_a"}),
        (network(ops.CumSum(), None, 0), ROWS, set()),
        (network(ops.ResizeBilinear((16, 16)), (WIDTH,)), IMAGES, set()),
        (*transposed(4, (WIDTH, WHOLE)), set()),
    ],
)
def test_accepted_strategies_are_right_and_report_their_hazards(net, shapes, kinds):
    report = sp.check(net, *data(shapes), devices=8)
    assert report.verdict == "checked"
    assert {hazard.kind for hazard in report.plan.hazards} - {"input_gradient_shares"} == kinds


def test_conv2d_transpose_puts_the_results_channels_last_in_its_device_matrix():
    net, shapes = transposed(2, ((1, 2, 1, 2), (2, 2, 1, 1)))
    trace = sp.simulate(net, *data(shapes), devices=8, dataset_strategy="full_batch").trace
    (sums,) = [event for event in trace if (event.kind, event.phase) == ("all_reduce", "forward")]
    assert sorted(map(tuple, sums.groups)) == [(0, 4), (1, 5), (2, 6), (3, 7)]


def test_a_split_softmax_exchanges_only_a_maximum_and_a_sum_for_each_row():
    net = network(ops.Softmax(), ((1, 8),))
    run = sp.simulate(
        net, *data(ROWS), devices=8, rules="any", dataset_strategy="as_used", input_grads=True
    )
    assert [(event.kind, event.phase) for event in run.trace] == [
        ("all_reduce", "forward"),
        ("all_reduce", "forward"),
        ("all_reduce", "backward"),
    ]
