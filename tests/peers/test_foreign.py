"""Real DTensor, real JAX and real MPI, each in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.peers.test_mpi import ROOT, mpiexec


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("library", ["dtensor", "jax"])
def test_our_shards_are_the_librarys_rank_by_rank(library):
    text = python("-m", f"tests.peers.foreign_programs.{library}_layouts", "100")
    assert "equal on every rank: {'layouts': 100," in text


@pytest.mark.parametrize(
    ("example", "faulty_version", "evidence"),
    [
        ("dtensor_halo", "torch 2.13.0", "as when a halo is missing"),
        ("jax_slice", "jax 0.10.2,", "it gives [5 6 7 5 6 7]"),
    ],
)
def test_an_example_catches_a_live_bug_or_says_that_it_is_gone(example, faulty_version, evidence):
    control, case = python(f"docs/examples/{example}.py").splitlines()[:2]
    assert control.endswith(": right")
    if case.startswith(faulty_version):
        assert evidence in case
    else:
        assert ": BUG" in case or "this version" in case


@pytest.mark.parametrize("count", [2, 4])
def test_per_rank_functions_run_on_mpi(count):
    status, text = mpiexec(count, "-m", "tests.peers.foreign_programs.on_mpi")
    assert status == 0, text
    assert text.count("agreed") == count
