"""A result that is judged in bands gets the verdict that it would get as a whole."""

import pytest

import simparallel as sp
from simparallel import driver, nn, ops
from simparallel.checking import bands
from simparallel.operators import REGISTRY
from simparallel.runtime import executor
from tests.networks import normal


def check():
    """Neither the batch nor the channels are a multiple of a band's width."""
    norm, pool = nn.BatchNorm2d(5), ops.MaxPool(2, 2).shard(((2, 1, 1, 1),))
    return sp.check(lambda x: pool(norm(x)), normal(14, 5, 4, 4), devices=2, randomize=True)


@pytest.fixture
def judged(monkeypatch):
    """Makes every result large, and lists each banded node's kind with whether it was accepted."""
    found, errors = [], bands.errors

    def noting(node, *rest):
        found.append((node.kind, bool(verdict := errors(node, *rest))))
        return verdict

    monkeypatch.setattr(bands, "errors", noting)
    monkeypatch.setattr(bands, "LARGE", 0)
    monkeypatch.setattr(executor, "BATCH", 1)
    return found


@pytest.mark.parametrize(
    ("kind", "band"), [("BatchNorm", 450), ("BatchNormGrad", 450), ("MaxPool", 60)]
)
def test_a_right_result_is_accepted_in_bands(monkeypatch, judged, kind, band):
    monkeypatch.setattr(bands, "BAND", band)
    assert check()
    assert (kind, True) in judged


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize(
    ("part", "output", "kind", "band"),
    [
        ("Normalize", 5, "BatchNorm", 450),
        ("ChannelVariance", 2, "BatchNorm", 450),
        ("NormalizeGrad", 7, "BatchNormGrad", 450),
        ("AffineGrad", 5, "BatchNormGrad", 450),
        ("MaxPool", 1, "MaxPool", 60),
    ],
)
def test_one_wrong_element_in_the_first_or_last_band_is_a_mismatch(
    monkeypatch, judged, part, output, kind, band, place
):
    kernel = REGISTRY[part].kernel

    def faulty(op, *operands):
        kernel(op, *operands)
        operands[output].flat[place] += 1e-9

    monkeypatch.setattr(bands, "BAND", band)
    monkeypatch.setattr(REGISTRY[part], "kernel", faulty)
    with pytest.raises(sp.Mismatch, match=f"The result of {kind}"):
        check()
    assert judged[-1] == (kind, False)


def test_a_large_check_gives_the_report_of_a_small_one(monkeypatch):
    small = check()
    monkeypatch.setattr(driver, "_RECYCLED", -1)
    large = check()
    assert (str(large), large.worst_error) == (str(small), small.worst_error)
