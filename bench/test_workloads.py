"""simparallel alone, under pytest-benchmark, which can save runs and compare them."""

import dataclasses

import pytest

from bench import problems, with_simparallel
from bench.with_simparallel import Simulated


def test_fresh(benchmark):
    cases = problems.fresh()
    assert benchmark.pedantic(
        with_simparallel.check, setup=lambda: ((next(cases),), {}), rounds=200, warmup_rounds=1
    )


@pytest.mark.parametrize("name", problems.STEADY)
def test_step(benchmark, name):
    """The first step must give what one rank gives."""
    problem = problems.STEADY[name]()
    alone = Simulated(dataclasses.replace(problem, mesh=dict.fromkeys(problem.mesh, 1)))
    alone.step()
    expected = alone.state()
    del alone
    sharded = Simulated(problem)
    sharded.step()
    assert problems.distance(sharded.state(), expected) < problem.allowed
    benchmark.pedantic(sharded.step, rounds=3 if name == "resnet50" else 20, warmup_rounds=1)
