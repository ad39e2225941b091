"""Cached kernels never go stale, and Numba's debugging switches work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import simparallel as sp

ROOT = Path(sp.__file__).parents[1]


def printed(code, folder, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_editing_a_helper_in_another_file_recompiles_the_kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_LOCATOR_CLASSES", raising=False)
    ignored = shutil.ignore_patterns("__pycache__")
    folder = shutil.copytree(ROOT / "simparallel", tmp_path / "simparallel", ignore=ignored)
    sources = {
        "outer": "from simparallel.kernels import middle\n@kernel\ndef f(): return middle.g()",
        "middle": "from simparallel.kernels.inner import N\n@helper\ndef g(): return N",
    }
    for name, source in sources.items():
        text = f"from simparallel.kernels.jit import helper, kernel\n{source}"
        (folder / "kernels" / f"{name}.py").write_text(text)
    code = "from simparallel.kernels.outer import f; print(f(), len(f.stats.cache_hits))"
    for number, hits in [("1", "0"), ("1", "1"), ("2", "0")]:
        (folder / "kernels" / "inner.py").write_text(f"N = {number}")
        assert printed(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")) == [number, hits]


def test_scalars_that_differ_only_in_what_they_call_get_different_kernels():
    from simparallel.kernels import jit, scan

    def calling(inner):
        return lambda x: inner(x)

    one, two, again = (
        jit.specialise(scan._scan, calling(inner)).__name__
        for inner in (lambda x: x + 1, lambda x: x + 2, lambda x: x + 1)
    )
    assert one == again != two


UNEVEN = """
import numpy as np, simparallel as sp
from simparallel import ops
from simparallel.kernels import shifted, tiles as cut
from simparallel.kernels.products import panels, registers

cut.TILE, cut.SLAB = 24, 900
tiles = (1, 1, 3, 2)

def net(x, w):
    y = ops.Conv2D(2, 3, pad_mode="same").shard((tiles, (1, 1, 1, 1)))(x, w)
    return ops.MaxPool(3, 2, "same").shard((tiles,))(y)

rng = np.random.default_rng(0)
x, w = rng.normal(size=(3, 3, 4, 19)), rng.normal(size=(2, 3, 3, 3))
print(sp.check(net, x, w, devices=6, rules="any").verdict)

panels.LEAST = shifted.LEAST = 1, 1, 1, 1
shifted.WIDENING = 1
registers.suffice = lambda: True
print(sp.check(net, x, w, devices=6, rules="any").verdict)
product = ops.MatMul().shard(((1, 1), (1, 2)))
print(sp.check(product, rng.normal(size=(37, 9)), rng.normal(size=(9, 70)), devices=2).verdict)
"""


@pytest.mark.parametrize("switch", ["NUMBA_BOUNDSCHECK", "NUMBA_DISABLE_JIT"])
def test_kernels_stay_inside_their_shards_when_every_index_is_checked(switch):
    assert printed(UNEVEN, ROOT, **{switch: "1"}) == ["checked"] * 3


# Element-wise operators differ in their scalars alone, so four of them reach all their loops.
# A kernel indexes alike in every dtype, and compiling it for one is enough.
GENERATED = """
from simparallel.kernels import jit
from simparallel.operators.pointwise import _Pointwise
from simparallel.testing.campaign import Campaign
from simparallel.testing.cases import catalogue

names = [kind.__name__ for kind in catalogue.enrolled(None) if not issubclass(kind, _Pointwise)]
names += ["Neg", "Add", "Less", "Select"]
tally = Campaign(0, tuple(names), ("operator",), "float32").run(range(6 * len(names)))
assert not tally.failures, tally.failures[0]
print(jit.CHECKED, len(set(names) - set(tally.operators)), tally.splits["empty shards"] > 0)
"""


def test_generated_cases_of_every_kernel_pass_when_every_index_is_checked():
    assert printed(GENERATED, ROOT, NUMBA_BOUNDSCHECK="1") == ["True", "0", "True"]
