"""The reference, the gradient rules and the expansions against PyTorch, which shares no code.

Every operator has a form, or has None for one, or is a part of an operator that has a form.
"""

import importlib
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from simparallel import Tensor, ops, reference
from simparallel.dtypes import BOOL, FLOAT64, INT32, INT64, widened
from simparallel.graph import Graph
from simparallel.operators import REGISTRY, Operator
from tests.operators.samples import SAMPLED, Draw, Unsharded, sample

FORMS = {
    name: form
    for path in sorted(Path(__file__).with_name("torch_forms").glob("*.py"))
    for name, form in importlib.import_module(f"tests.peers.torch_forms.{path.stem}").FORMS.items()
}
OPERATORS = {name for name, kind in REGISTRY.items() if kind.__module__.startswith("simparallel.")}
COMPARED = sorted(name for name in OPERATORS if FORMS.get(name))
PARTS = sorted(OPERATORS - set(FORMS))
SEEDS = range(10)


def _range(draw, normal):
    dtype, unit = draw.choice([(INT32, 1), (INT64, 1), (FLOAT64, 0.1), (FLOAT64, 0.25)])
    start, delta = draw.integer(-9, 9), draw.choice([1, 2, 3, -1, -3])
    limit = start + draw.integer(1, 20) * (1 if delta > 0 else -1)
    return (start * unit, limit * unit, delta * unit, dtype), []


def _fill(draw, normal):
    dtype, value = draw.choice([(FLOAT64, -0.3), (INT32, 7), (INT64, -2.7), (BOOL, 2)])
    return (dtype, normal().shape, value), []


def _apply_momentum(draw, normal):
    fields = draw.choice([False, True]), False, draw.choice([1.0, 0.25]), draw.choice([0.0, 0.1])
    return fields, [normal(), normal(), 0.05, normal(), 0.9]


def _adam_direction(draw, normal):
    """Without `nesterov`, which is not PyTorch's NAdam."""
    betas, step = (0.9, 0.99), draw.integer(1, 9)
    numbers = [1 / (1 - beta**step) for beta in betas] + [draw.choice([0.0, 0.1])]
    return (*betas, 1e-3), [normal(), normal(), normal() ** 2, normal(), *numbers]


# The fields and inputs of operators that have a form but no `sample`.
UNSAMPLED = {
    "AdamDirection": _adam_direction,
    "ApplyMomentum": _apply_momentum,
    "Choose": lambda draw, normal: ((), [normal(), normal(), draw.choice([False, True])]),
    "Fill": _fill,
    "MeanOverCopies": lambda draw, normal: ((), [normal(), np.array(draw.integer(1, 8), np.int32)]),
    "Range": _range,
}


def instance(name, seed):
    if name in SAMPLED:
        return sample(name, seed)
    draw, rng = Draw(name, seed), np.random.default_rng(seed)
    shape = [draw.size() for _ in range(draw.integer(0, 3))]
    fields, inputs = UNSAMPLED[name](draw, lambda: rng.normal(size=shape))
    return REGISTRY[name](*fields), [np.asarray(x) for x in inputs]


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy().astype(float)
    assert ours.shape == theirs.shape
    scale = max(1, np.abs(theirs).max())
    np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=1e-9 * scale)


def compare(name, seed, run=reference.run):
    """Assert that the outputs and gradients, as `run` computes them, equal PyTorch's."""
    op, arrays = instance(name, seed)
    ours = Unsharded(op, arrays)
    leaves = {leaf.value: leaf.load() for leaf in ours.graph.leaves}
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    found = FORMS[name](op, *tensors)
    outputs = found if isinstance(found, tuple | list) else (found,)
    for pair in zip(run(ours.forward, leaves, ours.results), outputs):
        assert_close(*pair)
    for index, weight in ours.weights.items():
        if outputs[index].requires_grad:
            outputs[index].backward(torch.tensor(weight), retain_graph=True)
    for gradient, x in zip(run(ours.graph.nodes, leaves, ours.slopes), tensors):
        assert_close(gradient, torch.zeros_like(x) if x.grad is None else x.grad)


class Expanding:
    """A `run` that expands whatever a plan could. It adds a fault to the operator `spoiled`."""

    def __init__(self, spoiled=None):
        self.spoiled, self.seen = spoiled, set()

    def __call__(self, nodes, leaves, wanted):
        values = {value: reference.wide(array) for value, array in leaves.items()}
        for node in nodes:
            outputs = self.evaluate(node, [values[value] for value in node.inputs])
            self.seen.add(name := type(node.op).__name__)
            if name == self.spoiled:  # zero is an index that no operator refuses
                outputs = [
                    np.asarray(x + 1) if x.dtype.kind == "f" else np.zeros_like(x) for x in outputs
                ]
            values.update(zip(node.outputs, outputs))
        return [values[value] for value in wanted]

    def evaluate(self, node, inputs):
        op = node.op
        if node.rule.coupled or not (op.kernel or op.view):
            with Graph() as inner:
                found = op.expand(*node.inputs)
            wanted = found if isinstance(found, tuple | list) else [found]
            return self(inner.nodes, dict(zip(node.inputs, inputs)), wanted)
        if type(op).reference is not Operator.reference:
            return reference.evaluate(node, inputs)
        # A stage of an expansion has only a kernel.
        outputs = [np.empty(x.shape, widened(x.dtype)) for x in node.outputs]
        site = SimpleNamespace(shape=lambda operand: inputs[operand].shape)
        op.kernel(*[x.copy() for x in inputs], *outputs, *[site] * op.positional)
        return outputs


@cache
def computed_in(name, seed):
    """The operators that a comparison runs when everything is expanded. It must hold."""
    compare(name, seed, run := Expanding())
    return run.seen


def test_every_sampled_operator_has_a_form_or_says_that_there_is_none():
    assert set(SAMPLED) - set(FORMS) == set()


@pytest.mark.parametrize("name", COMPARED)
def test_outputs_and_gradients_equal_torch(name):
    for seed in SEEDS:
        compare(name, seed)


@pytest.mark.parametrize("name", COMPARED)
def test_expansions_equal_torch(name):
    assert name in set().union(*[computed_in(name, seed) for seed in SEEDS])


@pytest.mark.parametrize("part", PARTS)
def test_a_fault_in_an_operator_without_a_form_fails_the_comparison_of_another(part):
    for name in COMPARED:
        for seed in SEEDS:
            if part in computed_in(name, seed):
                try:
                    compare(name, seed, Expanding(spoiled=part))
                except AssertionError:
                    return
    pytest.fail(f"No comparison depends on {part}. Give it a form, or None if PyTorch lacks it.")


@pytest.mark.parametrize("bounds", [(0.0, 0.3, 0.1), (0.0, 0.9, 0.3), (1.0, -0.2, -0.4)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_range_of_rounded_bounds_is_as_long_as_torchs(bounds, dtype):
    bounds = [np.array(x, dtype) for x in bounds]
    theirs = torch.arange(*map(torch.tensor, bounds))
    assert ops.Range()(*map(Tensor, bounds)).shape == tuple(theirs.shape)
