"""MindSpore 2.6's limits on operators that have a dynamic dimension."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from simparallel.graph import Graph, Node, Value
from simparallel.planner import given_layouts, strategy
from simparallel.planner.partition import fixed_strategies
from simparallel.planner.rulebook import Refusal, Strategy
from simparallel.planner.settings import Settings

_NEVER = ("Conv2DTranspose", "Conv2DBackpropInput", "DropoutDoMask", "UniformReal")
_LOOKUPS = ("EmbeddingLookup", "Gather", "GatherD", "SparseGatherV2")


def require_legal(graph: Graph, resized: Graph, settings: Settings) -> None:
    """Two traces of a network, at other sizes, show which of its dimensions are dynamic."""
    if not (settings.partitions and settings.rulebook.limits_dynamic_shapes):
        return
    twins, chosen = {node.name: node for node in resized.nodes}, fixed_strategies(graph, settings)
    outputs = {result.value for result in graph.results if result.role == "output"}
    for node in graph.nodes:
        twin = twins.get(node.name)
        if twin is None or node.phase != "forward":
            continue
        inputs, results = (
            _differing(node.inputs, twin.inputs),
            _differing(node.outputs, twin.outputs),
        )
        if any(inputs + results):
            for reason in _reasons(node, chosen.get(node), inputs):
                raise strategy.error(node, Refusal("dynamic-shape", f"{reason} in a dynamic shape"))
        returned = any(dims for x, dims in zip(node.outputs, results) if x in outputs)
        if returned and settings.pipeline_stages > 1:
            reason = "gives a pipeline's output, which cannot have a dynamic shape"
            raise strategy.error(node, Refusal("dynamic-output", reason))


def _differing(values: Sequence[Value], twins: Sequence[Value]) -> list[set[int]]:
    """For each value, the dimensions in which its twin has another size."""
    return [
        {dim for dim, (a, b) in enumerate(zip(value.shape, twin.shape)) if a != b}
        for value, twin in zip(values, twins)
    ]


def _reasons(node: Node, counts: Strategy | None, dynamic: list[set[int]]) -> Iterator[str]:
    """What a node cannot do. `dynamic` has each input's dynamic dimensions."""
    kind, attributes = node.kind, node.attributes
    layouts = (
        *attributes.get(given_layouts.INPUTS, ()),
        *attributes.get(given_layouts.OUTPUTS, ()),
    )
    if given_layouts.INTERLEAVED in attributes:
        yield "cannot be interleaved"
    if any(len(axes) > 1 for layout in layouts for axes in layout.dims):
        yield "cannot split one dimension over several axes"
    if kind in _NEVER:
        yield "cannot be sharded"
    if kind == "FlashAttentionScore" and node.op.keep_prob < 1:
        yield "cannot take a mask for dropout"
    if kind == "ResizeBilinear" and dynamic[0] & {2, 3}:
        yield "needs a static height and width"
    if counts is None:
        return
    split = {dim for dim, count in enumerate(counts[0]) if count > 1}
    if kind in _LOOKUPS and (axis := node.op.address.axis % len(counts[0])) in split & dynamic[0]:
        yield f"cannot split its dynamic axis {axis}"
    if kind == "Conv2D":
        slides = enumerate(node.op.slides(node.inputs[0].shape), 2)
        if any(dim in split and slide.length > slide.stride for dim, slide in slides):
            yield "cannot exchange halos"
    if kind.startswith(("Scatter", "TensorScatter")) and kind != "ScatterNd" and 0 in split:
        yield "cannot split its table's rows"
