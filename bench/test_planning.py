"""How fast plans are made, and how good they are: `pytest -s bench/test_planning.py`.

Each timing runs in a new process, so that no cache is warm. It includes tracing, not the import.
"""

from __future__ import annotations

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import simparallel as sp
from simparallel import nn
from simparallel.frontend.initializer import Initializer
from simparallel.layout import redistribute
from simparallel.layout.redistribute import lower_bound
from simparallel.models.dense import DenseStack
from simparallel.models.resnet import ResNet50
from simparallel.testing.campaign import Campaign
from tests.layout.test_redistribute import pairs
from tests.planner.brute_force import compare_with_brute_force
from tests.planner.test_cost import compare_with_the_trace


class Figures(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: int
    parameters: int
    cost: float
    memory: int
    collectives: int
    gap: float | None


def _planned(net: Any, inputs: list[Any], started: tuple[float, float], **options: Any) -> Figures:
    weights = net.trainable_params()
    plan = sp.plan(net, *inputs, optimizer=nn.Momentum(weights, 0.1, 0.9), **options)
    found = plan.cost, plan.memory, len(plan.collectives), plan.gap
    times = time.perf_counter() - started[0], time.process_time() - started[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak // (10**6 if sys.platform == "darwin" else 10**3)
    return Figures(*times, megabytes, sum(weight.size for weight in weights), *found)


def resnet(mode: str) -> Figures:
    started = time.perf_counter(), time.process_time()
    net = nn.WithLossCell(ResNet50(), nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
    inputs = [sp.initializer(0, (1024, 3, 224, 224)), sp.initializer(0, (1024,), sp.int32)]
    return _planned(net, inputs, started, devices=32, mode=mode)


def dense_stack() -> Figures:
    started = time.perf_counter(), time.process_time()
    refuse = mock.Mock(side_effect=AssertionError("A weight was drawn."))
    with mock.patch.object(Initializer, "recipe", lambda *_: refuse):
        net = DenseStack(84, 12288, 49152, ways=(64, 64))
        return _planned(net, [sp.initializer(0, (65536, 12288))], started, devices=4096)


def afresh(function: Callable[..., Figures], *arguments: Any) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(function, *arguments).result()
    print(f"\n{function.__name__}{arguments}: {figures}")
    return figures


def test_resnet_50_on_32_ranks_is_searched_in_10_seconds() -> None:
    searched, plain = afresh(resnet, "auto_parallel"), afresh(resnet, "semi_auto_parallel")
    assert searched.gap == 0
    assert searched.cost <= plain.cost
    assert searched.seconds < 10


def test_100_billion_parameters_on_4096_ranks_are_planned_in_5_seconds_and_1_gb() -> None:
    figures = afresh(dense_stack)
    assert figures.parameters > 100e9
    assert figures.megabytes < 1000
    assert figures.seconds < 5


def test_500_searches_equal_brute_force() -> None:
    counts = [compare_with_brute_force(seed) for seed in range(500)]
    print(f"\n500 networks, {sum(n > 1 for n in counts)} with a choice, {sum(counts)} plans")


def test_500_predicted_traces_are_the_executed_ones() -> None:
    campaign = Campaign(seed=60, kinds=("network",))
    counts = [compare_with_the_trace(campaign.case(index)) for index in range(500)]
    print(f"\n500 networks, {sum(counts)} collectives")


def test_redistribution_stays_near_the_lower_bound() -> None:
    means = {}
    for policy in ("least", "alltoall", "gather"):
        ratios = [
            sum(move.elements(shape) for move in redistribute(shape, *ends, policy)) / least
            for shape, *ends in pairs(5000)
            if (least := lower_bound(shape, *ends))
        ]
        means[policy] = statistics.mean(ratios)
        print(f"\n{policy}: {means[policy]:.2f} times the bound over {len(ratios)} pairs")
    assert means["least"] <= 1.25
