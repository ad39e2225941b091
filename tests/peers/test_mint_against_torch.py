"""`mint` has PyTorch's signatures. MindSpore cannot run all of it on a CPU, but PyTorch can."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import simparallel as sp
from simparallel import compat
from simparallel.frontend.mindspore2 import functional, mint

LINES = (Path(__file__).parents[2] / "tools" / "mindspore_cases.txt").read_text().splitlines()
# PyTorch cannot repeat these as they are written, or needs int64 where MindSpore takes any ints.
OTHERWISE = r"\||ms\.|Tensor|mint\.(full|zeros)\("
CASES = [x for x in LINES if x.startswith(("mint.", "F.")) and not re.search(OTHERWISE, x)]


def arrays():
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 4), "y": (3, 4), "ties": (3, 4), "w": (4, 2), "v": (4,), "t": (2, 3, 4)}
    found = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    found |= {"pos": rng.uniform(1, 2, (3, 4)), "mask": rng.random((3, 4)) < 0.5}
    found |= {"n": rng.integers(-4, 9, (3, 4)), "d": rng.integers(1, 5, (3, 4))}
    return found | {"labels": np.array([2, 0, 3]), "idx": np.array([[0, 3], [2, 2], [1, 0]])}


@pytest.fixture(autouse=True, scope="module")
def newer_methods():
    compat.install()
    __import__("mindspore")
    yield
    compat.uninstall()


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("case", CASES)
def test_a_function_gives_pytorchs_values(case):
    sides = [
        SimpleNamespace(mint=mint, F=functional, tensor=sp.Tensor),
        SimpleNamespace(mint=torch, F=torch.nn.functional, tensor=torch.tensor),
    ]
    found = [eval(case, vars(x) | {k: x.tensor(a) for k, a in arrays().items()}) for x in sides]
    ours, theirs = (x if isinstance(x, tuple) else (x,) for x in found)
    for mine, real in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.asnumpy(), real.numpy(), rtol=1e-6, strict=False)
        assert mine.shape == real.shape
