"""Generated cases a second on one core, with Hypothesis and the finite differences included.

pytest bench/test_generated.py -s
"""

import time

import pytest
from hypothesis import given, seed, settings

from simparallel.testing import strategies as sps
from simparallel.testing.campaign import Campaign


@pytest.fixture(scope="module", autouse=True)
def kernels_loaded():
    Campaign(seed=99).run(range(1000))


@pytest.mark.parametrize(
    ("cases", "count", "least"),
    [(sps.operator_cases, 2000, 150), (sps.networks, 600, 40)],
    ids=["operators", "networks"],
)
def test_cases_a_second(benchmark, cases, count, least):
    sizes = []

    @seed(0)
    @settings(max_examples=count, database=None, deadline=None)
    @given(cases())
    def check(case):
        case.check()
        sizes.append(len(case.operators))

    start, cpu = time.perf_counter(), time.process_time()
    benchmark.pedantic(check, rounds=1)
    rate = len(sizes) / (time.perf_counter() - start)
    benchmark.extra_info["cases a second"] = rate
    print(
        f"\n{cases.__name__}: {rate:.0f} cases a second, "
        f"{len(sizes) / (time.process_time() - cpu):.0f} by CPU time; "
        f"{sum(sizes) / len(sizes):.1f} operators a case"
    )
    assert rate >= least
