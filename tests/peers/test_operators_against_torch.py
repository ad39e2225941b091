"""The reference and the gradient rules against PyTorch, which shares no code with them."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.operators.samples import SAMPLED, Unsharded, sample

FORMS = {
    name: form
    for path in sorted(Path(__file__).with_name("torch_forms").glob("*.py"))
    for name, form in importlib.import_module(f"tests.peers.torch_forms.{path.stem}").FORMS.items()
}


def test_every_operator_has_a_form_or_says_that_there_is_none():
    assert set(SAMPLED) - set(FORMS) == set()


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy().astype(float)
    assert ours.shape == theirs.shape
    scale = max(1, np.abs(theirs).max())
    np.testing.assert_allclose(ours.astype(float), theirs, rtol=0, atol=1e-9 * scale)


@pytest.mark.parametrize("name", [name for name in SAMPLED if FORMS.get(name)])
def test_outputs_and_gradients_equal_torch(name):
    for seed in range(10):
        op, arrays = sample(name, seed)
        ours = Unsharded(op, arrays)
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        found = FORMS[name](op, *tensors)
        outputs = found if isinstance(found, tuple | list) else (found,)
        for pair in zip(ours.outputs(), outputs):
            assert_close(*pair)
        for index, weight in ours.weights.items():
            if outputs[index].requires_grad:
                outputs[index].backward(torch.tensor(weight), retain_graph=True)
        for gradient, x in zip(ours.gradients(), tensors):
            assert_close(gradient, torch.zeros_like(x) if x.grad is None else x.grad)
