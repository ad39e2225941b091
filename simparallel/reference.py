"""The unsharded interpreter: plain NumPy in float64, with no kernel, layout or bus."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simparallel.graph import Node, Value
from simparallel.graph.dtypes import FLOAT64, is_float, widened

Array = NDArray[Any]
# Sees (node, inputs, outputs), and returns the outputs to go on with.
Adjust = Callable[[Node, Sequence[Array], Sequence[Array]], Sequence[Array]]


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """One node's outputs. Floats go in and come out as float64."""
    found = node.op.reference(*inputs)
    if not isinstance(found, tuple | list):
        found = (found,)
    outputs = [np.asarray(x, widened(value.dtype)) for x, value in zip(found, node.outputs)]
    if [x.shape for x in outputs] != [value.shape for value in node.outputs]:
        raise ValueError(
            f"The reference of {node} gives shapes {[x.shape for x in outputs]}, but its rule "
            f"{node.rule} gives {[value.shape for value in node.outputs]}."
        )
    return outputs


def wide(array: Array) -> Array:
    """The array as the reference takes it."""
    return array.astype(FLOAT64) if array.dtype != FLOAT64 and is_float(array.dtype) else array


def rounded(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """An `Adjust` that rounds each output to its declared dtype."""
    return [wide(x.astype(value.dtype, copy=False)) for x, value in zip(outputs, node.outputs)]


def run(
    nodes: Sequence[Node],
    leaves: Mapping[Value, Array],
    wanted: Iterable[Value],
    adjust: Adjust | None = None,
) -> list[Array]:
    """The `wanted` values. Every other one is released after its last use."""
    wanted = list(wanted)
    last = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
    for value in wanted:
        last.pop(value, None)
    values = {value: wide(array) for value, array in leaves.items()}
    with np.errstate(all="ignore"):
        for node in nodes:
            inputs = [values[value] for value in node.inputs]
            outputs = evaluate(node, inputs)
            values.update(zip(node.outputs, adjust(node, inputs, outputs) if adjust else outputs))
            for value in (*node.inputs, *node.outputs):
                if last.get(value) is node:
                    values.pop(value, None)
    return [values[value] for value in wanted]
