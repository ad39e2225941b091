"""What importing and compiling cost, in modules and compilations rather than seconds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import simparallel as sp

CHECK = """
import logging, numpy as np, simparallel as sp
logging.basicConfig(level=logging.INFO)
def check(m, k, n, strategy):
    product, rng = sp.ops.MatMul().shard(strategy), np.random.default_rng(0)
    report = sp.check(product, rng.normal(size=(m, k)), rng.normal(size=(k, n)), devices=4)
    logging.info(report.verdict)
check(4, 4, 4, ((4, 1), (1, 1)))
"""


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_importing_and_planning_load_no_heavy_library():
    loaded = python(
        "import sys, numpy as np, simparallel as sp\n"
        "sp.plan(sp.ops.Neg(), np.ones(8), devices=8).collectives\n"
        "print(*sys.modules)"
    ).split()
    heavy = {"numba", "hypothesis", "pytest", "scipy", "rich", "torch", "jax", "mpi4py"}
    assert heavy.isdisjoint(loaded)
    assert "mindspore" not in loaded


def test_a_read_only_install_compiles_once_and_new_shapes_compile_nothing(tmp_path):
    package = tmp_path / "simparallel"
    shutil.copytree(Path(sp.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but nobody can make a folder where a file is.
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    before = sorted(package.rglob("*"))
    environment = {key: value for key, value in os.environ.items() if "NUMBA_CACHE" not in key}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}

    cold = python(CHECK + "check(6, 8, 10, ((1, 2), (2, 2)))", cwd=tmp_path, env=environment)
    first, second, _ = cold.split("checked")
    assert "compiling" in first
    assert "compiling" not in second
    assert "compiling" not in python(CHECK, cwd=tmp_path, env=environment)
    assert sorted(package.rglob("*")) == before


def test_results_are_the_same_bits_whichever_kernel_was_compiled_first(tmp_path):
    code = """
import numpy as np, simparallel as sp
x = np.random.default_rng(0).standard_normal((8, 333), np.float32)
networks = [sp.ops.Softmax(), lambda x: sp.ops.GeLU()(x).sum(1) % 0.3]
runs = {i: sp.simulate(networks[i], x, devices=2).output.full() for i in %s}
print(runs[0].tobytes().hex(), runs[1].tobytes().hex())
"""
    cold, warm = (
        python(code.replace("%s", "[0, 1]"), env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
        for _ in range(2)
    )
    other = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "other")}
    assert cold == warm == python(code.replace("%s", "[1, 0]"), env=other)


def test_a_warm_start_loads_neither_numbas_compiler_nor_scipy_linalg():
    python(CHECK)
    loaded = python(CHECK + "import sys; print(*sys.modules)").split()
    assert "numba" in loaded
    assert {"numba.np.arraymath", "scipy.linalg"}.isdisjoint(loaded)


def test_scipy_and_numba_work_as_ever_after_a_warm_start():
    python(CHECK)
    later = """
import numba, scipy.linalg.cython_blas
print(len(scipy.linalg.cython_blas.__pyx_capi__) > 100, scipy.linalg.det(2 * np.eye(2)))
print(numba.njit(lambda x: (x @ x).sum())(np.ones((2, 2))))
"""
    assert python(CHECK + later).split()[:3] == ["True", "4.0", "8.0"]


def test_scipy_is_whole_if_its_import_overlaps_the_loading_of_blas():
    overlapping = """
import sys
from importlib.machinery import ExtensionFileLoader as Loader
from simparallel.host import scipy_blas

def as_another_thread_would(self, module, run=Loader.exec_module):
    run(self, module)
    if module.__name__.endswith("cython_blas"):
        import scipy.linalg

Loader.exec_module = as_another_thread_would
scipy_blas.load()
print(sys.modules["scipy.linalg"].cython_blas is scipy_blas.load())
"""
    assert python(overlapping).split() == ["True"]
