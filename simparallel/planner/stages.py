"""Pipelines: the ranks on which each node runs, and on which each leaf lies."""

from __future__ import annotations

import math

from simparallel.errors import StrategyError, Unsupported
from simparallel.graph import Graph, Node, Value
from simparallel.operators.accumulate import MicroBatch
from simparallel.planner import strategy as strategies
from simparallel.planner.rulebook import Refusal
from simparallel.planner.settings import Settings

Stages = dict[Node | Value, int]


def stage_ranks(graph: Graph, settings: Settings) -> dict[Node | Value, range]:
    """The ranks of whatever belongs to one stage. Everything else is on all ranks.

    That rest is the constants, and the scalars that every stage needs, such as a learning rate.
    """
    if settings.pipeline_stages == 1 or settings.mode == "stand_alone":
        return {}
    _require_a_pipeline(graph, settings)
    stages = _of_network(graph, settings)
    for node in graph.nodes:
        if node not in stages and (stage := _beside_operands(node, stages)) is not None:
            stages[node] = stage
    size = settings.stage_devices
    return {item: range(stage * size, (stage + 1) * size) for item, stage in stages.items()}


def require_equal_stages(settings: Settings) -> None:
    if settings.devices % settings.pipeline_stages:
        raise _refusal(
            "pipeline-devices",
            f"{settings.pipeline_stages} pipeline stages do not divide {settings.devices} devices",
        )


def _require_a_pipeline(graph: Graph, settings: Settings) -> None:
    count = settings.pipeline_stages
    if not settings.partitions:
        raise Unsupported(f"pipeline_stages={count} is not supported in {settings.mode} mode.")
    searched = settings.mode == "auto_parallel" and settings.search_mode != "sharding_propagation"
    if searched and settings.rulebook.pipeline_search_by_propagation_only:
        raise _refusal(
            "pipeline-search",
            "MindSpore searches a pipeline's strategies only with "
            "search_mode='sharding_propagation'; rules='any' takes every search",
        )
    used = sorted(set(graph.stages.values()))
    if used != list(range(count)):
        raise _refusal(
            "pipeline-stages",
            f"With pipeline_stages={count} the cells' pipeline_stage must take every value from 0 "
            f"to {count - 1}, but those that run have {used or 'none'}",
        )
    if settings.rulebook.micro_batch_per_stage and graph.losses:
        cuts = [x for x in graph.nodes if isinstance(x.op, MicroBatch) and not x.inputs[0].node]
        micro = max([node.op.count for node in cuts], default=1)
        if micro < count:
            raise _refusal(
                "micro-batches",
                f"MindSpore trains {count} stages on at least {count} micro-batches, not {micro}: "
                "use nn.PipelineCell, or rules='any'",
            )


def _refusal(rule: str, reason: str) -> StrategyError:
    return StrategyError(f"{reason} (rule {rule}).", rule=rule)


def _of_network(graph: Graph, settings: Settings) -> Stages:
    """A node outside any staged cell joins its latest input, or else its earliest user."""
    network = [
        node
        for node in graph.nodes
        if graph.in_network(node) or (node.phase == "forward" and node in graph.stages)
    ]
    stages: Stages = {}
    for node in network:
        latest = max([stages[x.node] for x in node.inputs if x.node in stages], default=-1)
        stage = graph.stages.get(node, latest)
        if (
            stage < latest
            and settings.rulebook.stages_in_order
            and not settings.pipeline_interleave
        ):
            reason = f"is in stage {stage}, but takes a tensor from the later stage {latest}"
            raise strategies.error(node, Refusal("pipeline-order", reason))
        if stage >= 0:
            stages[node] = stage
    needed: dict[Value, int] = {}
    for node in reversed(network):
        users = [needed[value] for value in node.outputs if value in needed]
        stage = stages.setdefault(node, min(users, default=0))
        for value in node.inputs:
            needed[value] = min(stage, needed.get(value, stage))
    for leaf in graph.leaves:
        if leaf.kind == "input" or (leaf.kind == "state" and leaf.value in needed):
            stages[leaf.value] = needed.get(leaf.value, 0)
    return stages


def _beside_operands(node: Node, stages: Stages) -> int | None:
    """The stage of a node of the backward pass or the update: where its largest tensors are."""

    def stage_of(value: Value) -> int | None:
        return stage_of(value.like) if value.like else stages.get(value.node or value)

    if node.adjoint:
        return stages.get(node.adjoint.forward)
    if node.kind == "Accumulate":  # terms that one stage made cross to another as one sum
        stage, *others = {stages.get(value.node or value) for value in node.inputs}
        if stage is not None and not others:
            return stage
    anchors = [x.like for x in node.outputs if x.like] + [node.inputs[i] for i in node.op.writes]
    held = [value for value in anchors or node.inputs if stage_of(value) is not None]
    largest = max(held, key=lambda value: math.prod(value.shape), default=None)
    if largest and (math.prod(largest.shape) > 1 or len(set(map(stage_of, held))) == 1):
        return stage_of(largest)
    return None if node.strategy is None and node.follows else 0
