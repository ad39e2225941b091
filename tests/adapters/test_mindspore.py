import subprocess
import sys

import numpy as np
import pytest

import simparallel as sp
from simparallel.adapters import mindspore


def test_a_tensor_map_counts_axes_from_the_right():
    layout = mindspore.to_layout([2, 2, 2], [0, 2])
    held = sp.shard(np.arange(4).reshape(2, 2), layout).shards
    assert [x.item() for x in held] == [0, 2, 0, 2, 1, 3, 1, 3]
    assert mindspore.from_layout(layout) == ([2, 2, 2], [0, 2])


def test_neighbouring_axes_of_one_dimension_become_one():
    layout = sp.Mesh(a=2, b=3, c=2).layout(None, ("a", "b"))
    assert mindspore.from_layout(layout) == ([6, 2], [-1, 1])


def test_the_planners_layouts_convert_too():
    matmul = sp.ops.MatMul().shard(((2, 1), (1, 4)))
    run = sp.simulate(lambda x, w: matmul(x, w), np.ones((8, 4)), np.ones((4, 8)), devices=8)
    assert mindspore.from_layout(run.output.layout) == ([2, 4], [1, 0])


@pytest.mark.parametrize(
    "layout",
    [
        sp.Mesh(a=2, b=2).layout(("b", "a")),
        sp.Mesh(a=2).layout(None, partial="a"),
        sp.Mesh(a=2).layout(sp.Strided("a", 2)),
        sp.Mesh(a=2, ranks=[1, 0]).layout("a"),
    ],
    ids=str,
)
def test_what_a_tensor_map_cannot_say_is_refused(layout):
    with pytest.raises(sp.Unsupported, match="cannot describe"):
        mindspore.from_layout(layout)


@pytest.mark.parametrize(("tensor_map", "message"), [([2], "entry 2"), ([0, 0], "used twice")])
def test_a_bad_tensor_map_is_named(tensor_map, message):
    with pytest.raises(ValueError, match=message):
        mindspore.to_layout([2, 4], tensor_map)


def test_no_library_is_imported_until_its_adapter_is():
    code = "import sys, simparallel.adapters.mindspore; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
