"""The `mindspore` alias."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import simparallel as sp
from simparallel import compat
from simparallel.compat.modules import MODULES


@pytest.fixture
def mindspore():
    compat.install()
    yield importlib.import_module("mindspore")
    compat.uninstall()


def test_every_module_imports_and_names_what_it_lacks(mindspore):
    for name in MODULES:
        module = importlib.import_module(f"mindspore.{name}".rstrip("."))
        with pytest.raises(sp.Unsupported, match=f"{module.__name__}.Nothing is not supported"):
            module.Nothing  # noqa: B018
    with pytest.raises(sp.Unsupported, match=r"mindspore\.lite"):
        importlib.import_module("mindspore.lite")


def test_names_are_simparallels_own(mindspore):
    assert mindspore.ops.operations.TensorAdd is sp.ops.Add
    assert mindspore.nn.optim.momentum.Momentum is sp.nn.Momentum
    assert mindspore.train.callback.LossMonitor is sp.callback.LossMonitor
    assert mindspore.Layout((2,), ("dp",))("dp") == sp.Mesh(dp=2).layout("dp")


def test_the_context_object_reads_and_writes_the_context(mindspore):
    held = mindspore.parallel._auto_parallel_context.auto_parallel_context()
    assert not held.get_device_num_is_set()
    held.set_device_num(4)
    assert held.get_device_num_is_set()
    assert held.get_device_num() == sp.context.get_auto_parallel_context("device_num") == 4


def test_slices_by_a_tensor_map_join_to_the_whole(mindspore):
    helpers, whole, slices = mindspore.parallel._tensor, np.arange(24).reshape(4, 6), []
    for rank, (column, _, row) in enumerate(np.ndindex(3, 2, 2)):
        sp.context.set_auto_parallel_context(global_rank=rank)
        slices.append(helpers._load_tensor(sp.Tensor(whole), [3, 2, 2], [0, 2]).asnumpy())
        np.testing.assert_array_equal(slices[-1], whole.reshape(2, 2, 3, 2)[row, :, column])
    joined = helpers._reshape_param_data(sp.Tensor(np.concatenate(slices)), [3, 2, 2], [0, 2])
    np.testing.assert_array_equal(joined.asnumpy(), whole)


def test_a_rank_loads_one_saved_slice_only_if_it_is_the_one_it_needs(mindspore):
    sp.context.set_auto_parallel_context(global_rank=1)
    infer, saved = mindspore.parallel._utils._infer_rank_list, {"w": ([2, 2], [1, -1])}
    assert infer(saved, {"w": ([2], [0, -1])}) == {"w": ([2], True)}
    assert infer(saved, {"w": ([2], [-1, 0])}) == infer(saved) == {"w": ([0, 2], False)}


def test_a_ranks_batch_takes_its_place_among_zeros(mindspore):
    utils = mindspore.parallel._utils
    (full,) = utils._to_full_tensor(sp.Tensor([[1, 2]]), 3, 1)
    assert full.asnumpy().tolist() == [[0, 0], [1, 2], [0, 0]]
    assert utils._to_full_shapes([(1, 2)], 3) == [(3, 2)]


def test_the_manual_lists_every_kind_of_hazard():
    package = Path(sp.__file__).parent
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    manual = (
        (Path(__file__).parents[2] / "docs/mindspore.md").read_text().partition("## Hazards")[2]
    )
    kinds = set(re.findall(r'Hazard\(\s*"(\w+)"', source))
    assert kinds == set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))
