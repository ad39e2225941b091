"""Holds a program to what the user asked for, where a wrong plan would still give right numbers.

Shards are checked against the program's own layouts, and in float64 no reduction shows its dtype.
So these rules are worked out again here, from the graph and the settings, without the planner.
"""

from __future__ import annotations

import math
from collections import Counter

from simparallel.checking.shards import describe
from simparallel.dtypes import FLOAT64
from simparallel.errors import Mismatch
from simparallel.graph import Graph, Leaf, Node, Value
from simparallel.host.types import Array, Shape
from simparallel.judging import diagnosis
from simparallel.judging.diagnosis import Subject
from simparallel.layout import Layout
from simparallel.planner import Settings
from simparallel.planner.partition import Partition
from simparallel.planner.program import Compute, Finished, Program, Slot, Transfer
from simparallel.planner.rulebook import Strategy


def require_as_asked(program: Program, graph: Graph, settings: Settings, step: int) -> None:
    """Raise Mismatch where a strategy, a stage, a dtype or the split convention is not obeyed."""
    # Most slots are float64 and cut evenly, which no option can have asked to be otherwise.
    if any(slot.tiling is None or slot.dtype is not FLOAT64 for slot in program.slots):
        _require_slots(program, graph, settings, step)
    staged = settings.pipeline_stages > 1
    for mark in program.instructions if settings.partitions else ():
        if type(mark) is Finished and (staged or mark.node.strategy is not None):
            _require_obeyed(mark, graph, settings, step)
    if graph.has("Cast"):
        _require_gradient_precision(program, graph, settings, step)


def _require_slots(program: Program, graph: Graph, settings: Settings, step: int) -> None:
    for leaf in graph.leaves:
        slot = program.leaves[leaf.value]
        if problem := _wrong_dtype(slot, leaf.value) or _wrong_cut(slot, settings.split):
            subject = Subject(f"The value of {leaf.name}", "", "forward", step)
            raise diagnosis.of_form(subject, problem)
    for instruction in program.instructions:
        if type(instruction) is Finished:
            for slot, value in zip(instruction.outputs, instruction.node.outputs):
                if problem := _wrong_dtype(slot, value):
                    raise _mismatch(instruction.node, step, problem)
        for slot in instruction.writes:
            if problem := _wrong_cut(slot, settings.split):
                raise _miscut(instruction, step, problem)


def _require_obeyed(mark: Finished, graph: Graph, settings: Settings, step: int) -> None:
    if problem := _disobeyed(mark, graph, settings):
        raise _mismatch(mark.node, step, problem)


def confirmed_copies(partition: Partition, leaf: Leaf) -> Array:
    """The divisor of `gradients_mean` that the plan supplies. Raises Mismatch if it miscounts."""
    assert leaf.value.like is not None
    supplied, counted = partition.load(leaf), count_copies(partition.as_used(leaf.value.like))
    if supplied != counted:
        subject = Subject(f"The divisor of {leaf.name}", leaf.name, "backward", 1)
        problem = f"it is {supplied}, and {counted} ranks hold each slice of the parameter"
        raise diagnosis.of_form(subject, problem)
    return supplied


def count_copies(layout: Layout) -> int:
    """How many ranks hold the first rank's slice of a tensor."""
    axes = [axis for dimension in layout.dims for axis in dimension]
    positions = range(len(layout.ranks))
    return sum(all(p // axis.stride % axis.size == 0 for axis in axes) for p in positions)


def _mismatch(node: Node, step: int, problem: str) -> Mismatch:
    return diagnosis.of_form(Subject(describe(node), node.owner, node.phase, step), problem)


def _miscut(instruction: object, step: int, problem: str) -> Mismatch:
    if isinstance(instruction, Transfer):
        operator, phase = instruction.cause
        subject = Subject(f"A tensor moved for '{operator}'", operator, phase, step)
        return diagnosis.of_form(subject, problem)
    assert isinstance(instruction, Compute)
    return _mismatch(instruction.node, step, problem)


def _disobeyed(mark: Finished, graph: Graph, settings: Settings) -> str:
    node = mark.node
    if settings.pipeline_stages > 1 and node.phase == "forward" and node in graph.stages:
        size, stage = settings.devices // settings.pipeline_stages, graph.stages[node]
        if mark.placement.ranks != range(stage * size, (stage + 1) * size):
            return f"it runs on ranks {mark.placement.ranks}, which are not those of stage {stage}"
    if node.strategy is None or node.kind == "Cast" or not node.inputs:  # MindSpore skips a Cast's
        return ""
    used = mark.placement.strategy
    if used != node.strategy and _of_tensors(used) != _of_tensors(node.strategy):
        return f"it runs with the strategy {_of_tensors(used)}, and was given {node.strategy}"
    return ""


def _of_tensors(strategy: Strategy) -> Strategy:
    """Without the empty entries of scalars, which may be left out."""
    return tuple([counts for counts in strategy if counts])


def _wrong_dtype(slot: Slot, value: Value) -> str:
    if slot.dtype in (value.dtype, FLOAT64):
        return ""
    return f"the ranks hold it in {slot.dtype}, and it is declared as {value.dtype}"


def _wrong_cut(slot: Slot, convention: str) -> str:
    """Sizes that divide are cut alike in every convention, and explicit ranges follow none."""
    layout = slot.layout
    if slot.tiling is not None:
        return ""
    for dim, size in enumerate(slot.shape):
        if layout.ranges and layout.ranges[dim] is not None:
            continue
        held = tuple(span.stop - span.start for span in layout.spans(dim, size))
        due = _sizes(size, [axis.size for axis in layout.dims[dim]], convention)
        if held != due:
            return f"dimension {dim} is cut into {held}, and split={convention!r} gives {due}"
    return ""


def _sizes(size: int, counts: list[int], convention: str) -> Shape:
    """The size of each block when axes of these lengths, from major to minor, cut a dimension."""
    blocks = math.prod(counts)
    if convention == "nested" and len(counts) > 1:
        majors = _sizes(size, counts[:1], "ceil")
        return tuple(x for major in majors for x in _sizes(major, counts[1:], "nested"))
    if convention in ("nested", "ceil"):
        chunk = (size + blocks - 1) // blocks
        return tuple(len(range(size)[i * chunk : (i + 1) * chunk]) for i in range(blocks))
    if convention == "balanced":
        return tuple(len(range(i, size, blocks)) for i in range(blocks))
    return (size // blocks,) * blocks


def _require_gradient_precision(
    program: Program, graph: Graph, settings: Settings, step: int
) -> None:
    """`gradient_fp32_sync` says whether a parameter's gradient is reduced before it is widened."""
    parameters = {leaf.value for leaf in graph.state.values()}
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    uses.update(result.value for result in graph.results)
    makers: dict[Slot, Compute | Transfer] = {}
    for instruction in program.instructions:
        if not isinstance(instruction, Compute | Transfer):
            continue
        makers.update(dict.fromkeys(instruction.writes, instruction))
        if isinstance(instruction, Transfer) or not _widens_gradient(instruction.node, parameters):
            continue
        node, (narrow,) = instruction.node, instruction.node.inputs
        if settings.gradient_fp32_sync:
            wrong = uses[narrow] == 1 and _was_summed(instruction.reads[0], narrow, makers)
            used, due = narrow.dtype, node.outputs[0].dtype
        else:
            wrong = bool(instruction.reads[0].layout.partial)
            used, due = node.outputs[0].dtype, narrow.dtype
        if wrong:
            asked = f"gradient_fp32_sync={settings.gradient_fp32_sync} asks for {due}"
            raise _mismatch(node, step, f"this gradient is reduced in {used}, and {asked}")


def _widens_gradient(node: Node, parameters: set[Value]) -> bool:
    if node.kind != "Cast" or node.phase != "backward":
        return False
    (narrow,), (wide,) = node.inputs, node.outputs
    return wide.like in parameters and wide.dtype.itemsize > narrow.dtype.itemsize


def _was_summed(slot: Slot, value: Value, makers: dict[Slot, Compute | Transfer]) -> bool:
    """Whether a value's own kernel left a pending sum, which was carried out on the way here."""
    summed = False
    while isinstance(maker := makers.get(slot), Transfer):
        slot = maker.reads[0]
        summed = summed or (bool(slot.layout.partial) and slot.layout.reduction == "sum")
    return summed and maker is not None and maker.node is value.node
