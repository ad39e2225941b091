"""check_spmd has no autograd of torch's, so it refuses what would lose a gradient."""

import pytest
import torch

import simparallel as sp

ROWS = sp.Mesh(tp=2).layout("tp", None)
X = torch.linspace(-1, 2, 24).reshape(4, 6)
W = torch.linspace(-2, 1, 12).reshape(6, 2).requires_grad_()


def check(reference, *others):
    return sp.check_spmd(
        reference,
        lambda _, *inputs: reference(*inputs),
        X,
        *others,
        in_layouts=[ROWS, *[None] * len(others)],
        out_layouts=[ROWS],
    )


@pytest.mark.parametrize(
    "given", [W, 2 * W, [W], {"w": W}, torch.nn.Linear(6, 2)], ids=lambda x: type(x).__name__
)
def test_an_input_that_requires_a_gradient_is_refused(given):
    with pytest.raises(sp.Unsupported, match="Input 1 has a torch tensor that requires a gradient"):
        check(lambda x, _: x, given)


@pytest.mark.parametrize(
    "reference", [torch.nn.Linear(6, 2), lambda x: torch.from_numpy(x).float() @ W]
)
def test_a_parameter_that_no_input_shows_is_refused(reference):
    with pytest.raises(sp.Unsupported, match="requires a gradient"):
        check(reference)


def test_detached_tensors_are_checked():
    assert check(lambda x, w: x @ w, W.detach())
