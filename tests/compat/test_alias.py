"""The `mindspore` alias."""

import importlib
import re
from pathlib import Path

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
    assert mindspore.common.initializer.One is sp.initializers.One
    assert callable(mindspore.parallel.shard)
    assert mindspore.Layout((2,), ("dp",))("dp") == sp.Mesh(dp=2).layout("dp")


def test_the_context_object_reads_and_writes_the_context(mindspore):
    held = mindspore.parallel._auto_parallel_context.auto_parallel_context()
    assert not held.get_device_num_is_set()
    held.set_device_num(4)
    assert held.get_device_num_is_set()
    assert held.get_device_num() == sp.context.get_auto_parallel_context("device_num") == 4


def test_the_manual_lists_every_kind_of_hazard():
    package = Path(sp.__file__).parent
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    manual = (
        (Path(__file__).parents[2] / "docs/mindspore.md").read_text().partition("## Hazards")[2]
    )
    kinds = set(re.findall(r'Hazard\(\s*"(\w+)"', source))
    assert kinds == set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))
