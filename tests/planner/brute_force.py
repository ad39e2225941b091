"""Generated networks, with every plan that each can have. No table of the search is used."""

import dataclasses
import itertools
import math
import random
import re
from contextlib import suppress
from typing import NamedTuple

import pytest

import simparallel as sp
from simparallel.planner import strategy as strategies
from simparallel.testing.cases import build, catalogue
from simparallel.testing.cases.case import Case, attempt
from simparallel.testing.cases.draws import Seeded

# Few kinds, so that branches join and parameters are shared. Every third network takes any kind.
CORE = ("MatMul", "Add", "Mul", "ReLU", "Reshape", "Cast", "ReduceSum", "Conv2D")


class Outcome(NamedTuple):
    cost: float
    memory: int
    redistributed: int


def outcome(plan):
    moved = [e.bytes for e in plan.collectives if e.kind not in ("all_reduce", "reduce_scatter")]
    return Outcome(plan.cost, plan.memory, sum(moved))


def generated(seed, most=7):
    """A network without strategies, and a cluster on which splitting tiny tensors can pay."""
    rng = random.Random(seed)
    cluster = sp.Cluster(
        ranks_per_node=rng.choice([2, 8]),
        flops=10 ** rng.uniform(6, 9),
        memory_bandwidth=10 ** rng.uniform(7, 9),
        intra_node_bandwidth=10 ** rng.uniform(7, 10),
        inter_node_bandwidth=10 ** rng.uniform(7, 9),
        intra_node_latency=rng.choice([0, 1e-7, 1e-6]),
    )
    options = {
        "mode": "semi_auto_parallel",
        "devices": rng.choice([2, 4, 4, 8]),
        "fully_use_devices": rng.random() < 0.5,
        "cluster": cluster,
    }
    if rng.random() < 0.2:
        options |= {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
    kinds = catalogue.enrolled(None if seed % 3 == 0 else CORE)
    # It is generated with strategies, which shows that it has a legal plan.
    case = build.network(Seeded(seed), kinds, options, most=most)
    options = {**case.options, "mode": "auto_parallel"}
    if options["rules"] != "any":  # whose auto_parallel refuses a batch that does not divide
        options.setdefault("dataset_strategy", "full_batch")
    plain = {"strategy": None, "out_strategy": None, "matrix": None}
    steps = tuple(step._replace(**plain) for step in case.blueprint.steps)
    return Case(options, dataclasses.replace(case.blueprint, steps=steps))


def choices(plan):
    """By operator name, the strategies among which auto_parallel chooses."""
    settings, found = plan.partition.settings, {}
    for node in plan.partition.chosen:
        among = settings.rulebook.searched_factors(node)
        found[node.name] = strategies.legal(node, settings, settings.stage_devices, among)
    return found


def every_plan(case, seed, most):
    """Give strategies until at most `most` combinations are left; then plan each of those."""
    rng, first = random.Random(seed), case.plan()
    options, given = choices(first), {}
    for name in rng.sample(list(options), len(options)):
        if math.prod(map(len, options.values())) > most:
            # The plan's own strategy, if another might clash with a shared parameter's layout.
            own = case.options["rules"] != "any" or rng.random() < 0.5
            given[name] = first.strategies[name] if own else rng.choice(options[name])
            options[name] = [given[name]]
    outcomes = []
    for combination in itertools.product(*options.values()):
        with suppress(sp.StrategyError):
            outcomes.append(outcome(case.plan(strategies=dict(zip(options, combination)))))
    return given, outcomes


def compare_with_brute_force(seed, most=100):
    """Judge every kind of search on one network. Returns how many plans the network has."""
    case = generated(seed)
    given, outcomes = every_plan(case, seed, most)

    def search(**options):
        plan = case.plan(strategies=given, **options)
        assert plan.gap == 0
        assert given.items() <= plan.strategies.items()
        return plan

    plan = search()
    assert plan.cost == pytest.approx(min(x.cost for x in outcomes), rel=1e-9, abs=0)
    attempt(case, strategies=plan.strategies)  # which raises Mismatch

    spread = outcome(search(search_mode="sharding_propagation"))
    assert spread.redistributed == min(x.redistributed for x in outcomes)

    sizes = sorted({x.memory for x in outcomes})
    limit = random.Random(seed).choice([x for x in sizes if x < plan.memory] or sizes)
    tight = search(memory_limit=limit)
    assert tight.memory <= limit
    least = min(x.cost for x in outcomes if x.memory <= limit)
    assert tight.cost == pytest.approx(least, rel=1e-9, abs=0)

    with pytest.raises(sp.StrategyError, match=re.escape(f"({sizes[0]} bytes)")) as refusal:
        case.plan(strategies=given, memory_limit=sizes[0] - 1)
    assert refusal.value.rule == "memory"
    return len(outcomes)
