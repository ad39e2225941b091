"""Lists each node's candidates, and searches ever more of them until all are done or time is up."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from simparallel.errors import StrategyError, Unsupported
from simparallel.graph import Graph, Node
from simparallel.host.memory import show_bytes
from simparallel.planner import cost
from simparallel.planner import strategy as strategies
from simparallel.planner.partition import Partition, takes_strategy
from simparallel.planner.placement import Placement
from simparallel.planner.rulebook import Strategy
from simparallel.planner.search import solve
from simparallel.planner.search.problem import Problem
from simparallel.planner.search.varying import Clock, OutOfReach
from simparallel.planner.settings import Settings

Candidates = dict[Node, list[Strategy]]
# A search whose neighbours form fewer pairs than this takes about a second, and needs no rehearsal.
_SMALL = 100_000


class Found(NamedTuple):
    """The strategies, and the share of their cost that a better plan might save: 0 if none can."""

    strategies: dict[Node, Strategy]
    gap: float


def choose(graph: Graph, settings: Settings, fixed: Mapping[Node, Strategy]) -> Found:
    """The cheapest strategies that keep the fixed ones and fit in the memory limit."""
    clock = _clock(settings)
    everything = _all_candidates(graph, settings, fixed)
    if all(len(options) == 1 for options in everything.values()):
        return Found({node: options[0] for node, options in everything.items()}, 0.0)
    search = _Search(graph, settings, everything)
    rounds = list(_narrowings(everything, settings))
    rehearsed = sum(len(options) ** 2 for options in everything.values()) > _SMALL
    with suppress(OutOfReach):
        for candidates in [*rounds, everything] if rehearsed else [everything]:
            search.attempt(candidates, clock)
    # However short the time was, there is a plan to report.
    for candidates in rounds[1::-1]:
        if search.best is None and not search.settled:
            with suppress(OutOfReach):
                search.attempt(candidates, Clock(max(clock.left, 10)))
    return search.result(clock)


def _clock(settings: Settings) -> Clock:
    if settings.bus != "mpi":
        return Clock(settings.time_limit)
    if settings.time_limit not in (None, Settings.time_limit):
        raise Unsupported(
            "time_limit is not supported with bus='mpi': each process searches for itself, and "
            "they would stop at different plans. Search without MPI, and pass the result as "
            "strategies=."
        )
    return Clock()


class _Search:
    """The best plan so far, and a bound below which there is none."""

    def __init__(self, graph: Graph, settings: Settings, everything: Candidates) -> None:
        self.graph, self.settings, self.everything = graph, settings, everything
        self.best: tuple[float, dict[Node, Strategy]] | None = None
        self.settled = False
        self.widest: Problem | None = None
        cluster, devices = settings.cluster, settings.devices
        # No plan beats a perfect split of the work, with no communication.
        alone = [
            cost.compute_seconds(node, Placement(node.rule.form, {}, range(1), "even"), cluster)
            for node in graph.nodes
            if node.op.kernel and not node.op.expand
        ]
        self.ideal = self.bound = sum(alone) / devices
        self.byte_seconds = 0.0
        if settings.search_mode == "sharding_propagation":
            # One byte less outweighs any difference in time that strategies can plausibly make.
            touched = sum(math.prod(v.shape) for node in graph.nodes for v in node.outputs)
            bandwidth = min(cluster.intra_node_bandwidth, cluster.inter_node_bandwidth)
            latency = max(cluster.intra_node_latency, cluster.inter_node_latency)
            self.byte_seconds = (
                sum(alone)
                + touched / min(cluster.memory_bandwidth, bandwidth)
                + len(graph.nodes) * latency * devices.bit_length()
            )

    def attempt(self, candidates: Candidates, clock: Clock) -> None:
        complete = candidates is self.everything
        try:
            problem = Problem(self.graph, self.settings, candidates, self.byte_seconds, clock)
        except StrategyError:
            if complete:
                raise
            return
        choice, bound, proven = solve.cheapest(problem, clock)
        if self.widest is None or sum(problem.sizes) >= sum(self.widest.sizes):
            self.widest = problem
        if choice is not None:
            value = problem.objective.at(choice)
            if self.best is None or value <= self.best[0]:
                self.best = value, problem.strategies(choice)
        if complete:
            self.bound, self.settled = max(self.bound, bound), proven

    def result(self, clock: Clock) -> Found:
        if self.best is None:
            return self._without_a_plan(clock)
        value, chosen = self.best
        if self.settled:
            return Found(chosen, 0.0)
        gap = max(1 - self.bound / value, 0.0)
        cause = f"at time_limit={self.settings.time_limit:g} s" if clock.left <= 0 else "early"
        warnings.warn(
            f"The search for strategies stopped {cause}; the best plan may be up to {gap:.1%} "
            "cheaper than this one. Give it more time, or give some operators their strategies.",
            stacklevel=2,
        )
        return Found(chosen, gap)

    def _without_a_plan(self, clock: Clock) -> Found:
        problem, limit = self.widest, self.settings.memory_limit
        clock = Clock(max(clock.left, 10))
        start = solve.unconstrained(problem, clock).choice if problem else None
        if problem is None or start is None or limit is None:
            # The partitioner says what is wrong with the plainest plan, if anything is.
            plain = {node: options[0] for node, options in self.everything.items()}
            Partition(self.graph, self.settings, plain)
            return Found(plain, 1.0)
        needed, choice, proven = solve.smallest(problem, start, clock)
        if needed <= limit:
            self.best = problem.objective.at(choice), problem.strategies(choice)
            self.settled, self.bound = False, self.ideal
            return self.result(clock)
        if proven and problem.candidates is self.everything:
            raise does_not_fit("No plan fits", "the smallest", needed, self.settings)
        raise does_not_fit(
            "No plan found in the time fits", "the smallest found", needed, self.settings
        )


def does_not_fit(verdict: str, which: str, needed: int, settings: Settings) -> StrategyError:
    limit = settings.memory_limit
    return StrategyError(
        f"{verdict} in {show_bytes(limit)} per rank: {which} needs {show_bytes(needed)} "
        f"({needed} bytes) (rule memory). Raise memory_limit, or use more ranks or less data.",
        rule="memory",
    )


def candidates_of(node: Node, settings: Settings) -> list[Strategy]:
    """The legal strategies that the search may take, starting with the default if it is one."""
    devices, among = settings.stage_devices, settings.rulebook.searched_factors(node)
    options = strategies.legal(node, settings, devices, among)[::-1]
    batch = strategies.default(node, settings, devices)
    if batch in options:
        options.remove(batch)
        return [batch, *options]
    if not options:
        for find in (strategies.refusals, strategies.late_refusals):
            for refusal in find(node, batch, settings, devices):
                raise strategies.refuse(node, refusal, batch, settings, devices)
    return options or [batch]


def _all_candidates(graph: Graph, settings: Settings, fixed: Mapping[Node, Strategy]) -> Candidates:
    return {
        node: [fixed[node]] if node in fixed else candidates_of(node, settings)
        for node in graph.nodes
        if takes_strategy(node, settings)
    }


def _narrowings(everything: Candidates, settings: Settings) -> Iterator[Candidates]:
    """The default strategies; then also those that split one factor over all ranks, or two."""
    yield {node: options[:1] for node, options in everything.items()}
    for most in (1, 2):

        def simple(node: Node, strategy: Strategy, most: int = most) -> bool:
            counts = [n for n in strategies.to_counts(node, strategy).values() if n > 1]
            return len(counts) <= most and math.prod(counts) in (1, settings.stage_devices)

        yield {
            node: [first, *[option for option in rest if simple(node, option)]]
            for node, (first, *rest) in everything.items()
        }
