"""An operator's rounding magnitude is tight enough to show faults, and holds at any scale."""

import dataclasses

import numpy as np
import pytest

import simparallel as sp
from simparallel import reference
from simparallel.checking.tolerance import magnitudes
from simparallel.planner import Settings, strategy
from simparallel.testing.cases import primitive
from tests.operators.samples import Unsharded, every_operator, sample

# Those whose terms cancel, or whose functions magnify an argument's rounding.
DELICATE = [
    "AddN",
    "BCEWithLogitsLoss",
    "Cdist",
    "CumProd",
    "CumSum",
    "KLDivLoss",
    "L2Normalize",
    "Lerp",
    "LogSoftmax",
    "NLLLoss",
    "ReduceProd",
    "ResizeBilinear",
    "SigmoidCrossEntropyWithLogits",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "Softmax",
    "SoftmaxCrossEntropyWithLogits",
]


@every_operator
def test_a_magnitude_is_within_a_thousand_times_the_largest_value(name):
    for seed in range(4):
        op, arrays = sample(name, seed)
        graph = Unsharded(op, arrays)
        values = graph._leaves()
        for node in graph.graph.nodes:
            inputs = [values[value] for value in node.inputs]
            with np.errstate(all="ignore"):
                outputs = reference.evaluate(node, inputs)
                sizes = () if node.op.exact else magnitudes(node, inputs, outputs)
            values.update(zip(node.outputs, outputs))
            largest = max(np.abs(x.astype(float)).max() for x in (*inputs, *outputs))
            assert all(np.abs(size).max() <= 1000 * largest for size in sizes), node


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", DELICATE)
def test_large_small_and_shifted_inputs_give_no_false_mismatch(name, dtype):
    options = {"devices": 6, "rules": "any"}
    for seed, (scale, shift) in enumerate([(60, 0), (1e-4, 0), (1, 1e3), (1e-3, -5)]):
        op, arrays = sample(name, seed)
        if "Prod" in name:
            scale, shift = 10.0**-seed, 0  # a product that overflows does so in any layout
        node = Unsharded(op, arrays).forward[-1]
        legal = strategy.legal(node, Settings(**options), 6)
        arrays[0] = np.asarray(arrays[0] * scale + shift)
        arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]
        for chosen in (legal[0], legal[len(legal) // 2], legal[-1]):
            net = _first_output(primitive(name, **dataclasses.asdict(op)).shard(chosen))
            report = sp.check(net, *arrays, precision="native", randomize=False, **options)
            assert report.verdict == "checked"


def _first_output(op):
    """With the first input beside it, so that a result of zeros is not inconclusive."""

    def net(*inputs):
        found = op(*inputs)
        return found[0] if isinstance(found, tuple) else found, inputs[0]

    return net
