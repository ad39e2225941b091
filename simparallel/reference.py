"""The unsharded interpreter: plain NumPy in float64, with no kernel, layout or bus."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy import ndarray

from simparallel.dtypes import wide, widened
from simparallel.graph import Node, Value
from simparallel.host.types import Array

# Sees (node, inputs, outputs), and returns the outputs to go on with.
Adjust = Callable[[Node, Sequence[Array], Sequence[Array]], Sequence[Array]]


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    """One node's outputs. Floats go in and come out as float64."""
    found, value = node.op.reference(*inputs), node.outputs[0]
    if type(found) is ndarray and len(node.outputs) == 1 and found.shape == value.shape:
        dtype = widened(value.dtype)
        return [found if found.dtype is dtype else found.astype(dtype)]
    arrays, outputs = found if isinstance(found, (tuple, list)) else (found,), []
    for array, value in zip(arrays, node.outputs):
        array = np.asarray(array, widened(value.dtype))
        if array.shape == value.shape:
            outputs.append(array)
    if len(outputs) < len(node.outputs):
        raise ValueError(
            f"The reference of {node} gives shapes {list(map(np.shape, arrays))}, but its rule "
            f"{node.rule} gives {[value.shape for value in node.outputs]}."
        )
    return outputs


def rounded(node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """An `Adjust` that rounds each output to its declared dtype."""
    return [wide(x.astype(value.dtype, copy=False)) for x, value in zip(outputs, node.outputs)]


def run(
    nodes: Sequence[Node],
    leaves: Mapping[Value, Array],
    wanted: Sequence[Value],
    adjust: Adjust | None = None,
    small: bool = False,
) -> list[Array]:
    """The `wanted` values. Unless the graph is `small`, others are released after last use."""
    needed, releases = set(wanted), []
    if not small:
        for node in reversed(nodes):
            dead = {*node.inputs, *node.outputs} - needed
            releases.append(dead)
            needed |= dead
    values = {value: wide(array) for value, array in leaves.items()}
    with np.errstate(all="ignore"):
        for node in nodes:
            inputs = []
            for value in node.inputs:
                inputs.append(values[value])
            outputs: Sequence[Array] = evaluate(node, inputs)
            if adjust:
                outputs = adjust(node, inputs, outputs)
            for index, value in enumerate(node.outputs):
                values[value] = outputs[index]
            if releases:
                for value in releases.pop():
                    del values[value]
    return [values[value] for value in wanted]
