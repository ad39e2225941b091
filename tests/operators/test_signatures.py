"""Primitives take MindSpore's arguments, with its defaults, and no others."""

import pytest

from simparallel import ops


def test_defaults_that_differ_within_a_family():
    assert ops.TopK().sorted
    assert ops.ScatterUpdate().use_locking
    assert ops.ScatterNdUpdate().use_locking
    assert not ops.ScatterAdd().use_locking


@pytest.mark.parametrize(
    ("name", "arguments", "flag"),
    [
        ("ReduceSum", (1,), "keep_dims"),
        ("ReduceProd", ((0, 1),), "keep_dims"),
        ("ArgMaxWithValue", (0, "no"), "keep_dims"),
        ("TopK", (5,), "sorted"),
        ("Sort", (0, "ascending"), "descending"),
        ("CumSum", (1,), "exclusive"),
        ("ResizeBilinear", ((2, 2), False, "no"), "half_pixel_centers"),
    ],
)
def test_a_flag_must_be_a_boolean(name, arguments, flag):
    with pytest.raises(TypeError, match=f"{name}'s {flag} must be True or False"):
        getattr(ops, name)(*arguments)


@pytest.mark.parametrize("name", ["GatherD", "UnsortedSegmentMax", "UnsortedSegmentMin"])
def test_a_constructor_takes_nothing_that_the_call_would_override(name):
    with pytest.raises(TypeError, match="positional argument"):
        getattr(ops, name)(1)
