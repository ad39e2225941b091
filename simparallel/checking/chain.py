"""Holds a program to its graph, so that the checks of single operators and moves form a chain.

Those checks take their operands from the program's marks. A wrong tensor there would be left to
the end-to-end comparison, whose bound one huge element can widen.
"""

from __future__ import annotations

from simparallel.checking.shards import describe
from simparallel.errors import Mismatch
from simparallel.graph import Graph, Node, Result
from simparallel.judging import diagnosis
from simparallel.judging.diagnosis import Subject
from simparallel.planner.program import Finished, Moved, Program, Slot

_UNSEEN = "it is not shown to the checker in its turn"


def require_faithful(program: Program, graph: Graph, step: int) -> None:
    """Raise Mismatch unless every node is marked with its own inputs, and results are its own."""
    slots, waiting = dict(program.leaves), graph.nodes[::-1]
    if len(set(slots.values())) < len(slots):
        raise _miswired(
            "The program", step, "two of its inputs, states or constants are one tensor"
        )
    if len(program.results) != len(graph.results):
        raise _miswired("The program", step, "it has another number of results than its graph")
    sources: dict[Slot, Slot] = {}
    for mark in program.instructions:
        if type(mark) is Finished:
            node = waiting.pop() if waiting else mark.node
            if node is not mark.node:
                raise _miswired(node, step, _UNSEEN)
            for index, value in enumerate(node.inputs):
                if slots[value] is not mark.inputs[index]:
                    raise _miswired(node, step, f"it takes another tensor as input {index}")
            slots.update(zip(node.outputs, mark.outputs))
        elif type(mark) is Moved:
            sources[mark.reads[1]] = mark.reads[0]
    if waiting:
        raise _miswired(waiting[-1], step, _UNSEEN)
    for result, slot in zip(graph.results, program.results):
        while slot is not slots[result.value]:
            if slot not in sources:
                raise _miswired(result, step, "it is another tensor")
            slot = sources[slot]


def _miswired(what: str | Node | Result, step: int, problem: str) -> Mismatch:
    node = what.value.node if isinstance(what, Result) else what
    operator, phase = (node.owner, node.phase) if isinstance(node, Node) else ("", "forward")
    return diagnosis.of_form(Subject(describe(what), operator, phase, step), problem)
