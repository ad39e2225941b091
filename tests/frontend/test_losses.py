"""The loss layers, split over the batch, against their formulas."""

import numpy as np
import pytest

import simparallel as sp
from simparallel.frontend.nn import losses

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.1, 0.9, (2, 8, 3))
WEIGHT, POSITIVE = RNG.uniform(0.5, 2, (2, 3))
GAP, SIGMOID = np.abs(X - Y), 1 / (1 + np.exp(-X))


def entropy(p, positive=1):
    return -(positive * Y * np.log(p) + (1 - Y) * np.log(1 - p))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (losses.L1Loss(), GAP.mean()),
        (losses.MAELoss("sum"), GAP.sum()),
        (losses.MSELoss("none"), GAP**2),
        (losses.RMSELoss(), np.sqrt((GAP**2).mean())),
        (losses.SmoothL1Loss(0.25), np.where(GAP < 0.25, 2 * GAP**2, GAP - 0.125)),
        (losses.SoftMarginLoss(), np.log1p(np.exp(-X * Y)).mean()),
        (losses.BCELoss(), entropy(X)),
        (losses.BCELoss(sp.Tensor(WEIGHT), "mean"), (WEIGHT * entropy(X)).mean()),
        (losses.BCEWithLogitsLoss(), entropy(SIGMOID).mean()),
        (
            losses.BCEWithLogitsLoss("sum", sp.Tensor(WEIGHT), sp.Tensor(POSITIVE)),
            (WEIGHT * entropy(SIGMOID, POSITIVE)).sum(),
        ),
    ],
    ids=lambda item: type(item).__name__ if isinstance(item, losses.LossBase) else "",
)
def test_a_loss_is_its_formula_on_the_global_batch(layer, expected):
    np.testing.assert_allclose(sp.simulate(layer, X, Y, devices=4).output.full(), expected, 1e-9)


def test_cosine_embedding_pulls_alike_rows_together_and_pushes_others_past_the_margin():
    a = np.array([[1.0, 0], [1, 0], [1, 0], [1, 0]])
    b = np.array([[3.0, 4], [3, 4], [0, 1], [2, 0]])
    layer = losses.CosineEmbeddingLoss(0.5, "none")
    run = sp.simulate(layer, a, b, np.array([1, -1, -1, 1]), devices=4)
    np.testing.assert_allclose(run.output.full(), [0.4, 0.1, 0, 0], atol=1e-15)
