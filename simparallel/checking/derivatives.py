"""Judges a graph's gradients by finite differences, since both runs share the gradient rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simparallel import reference
from simparallel.errors import Mismatch, Unsupported
from simparallel.graph import Adjoint, Graph, Node, Value
from simparallel.graph.dtypes import is_float
from simparallel.host.buffers import Array

# Central differences err by about step**2 from curvature and 1e-16 / step from rounding. A
# gradient is wrong only if the steps agree with each other and none agrees with it.
_STEPS = (1e-6, 1e-5, 1e-7)
_CLOSE, _NOISE = 1e-6, 1e-14
# A slope counts as measured if it is known to this share of its size.
_SHARP = 1e-3
# A tensor whose elements are typically larger than this is a large one.
_LARGE = 10.0
# Of several inputs' verdicts the first of these stands. Rounding leaves one "blurred", or "faint"
# if the claimed slope is as small as the measured one: too small to matter beside any other.
_VERDICTS = ("wrong", "unknown", "blurred", "right", "faint")

Arrays = Mapping[Value, Array]
# A verdict, with the claimed and the measured slope.
_Verdict = tuple[str, tuple[float, float]]


class _Function(NamedTuple):
    """The sum of `outputs` times their upstream gradients, and its claimed gradients."""

    nodes: Sequence[Node]
    upstream: Sequence[tuple[Value, Value]]
    gradients: Sequence[tuple[Value, Value]]


def compare_with_differences(graph: Graph, seed: int = 0) -> bool | None:
    """Raises Mismatch for a gradient that is not the derivative.

    False if differences cannot tell, and None if no gradient claims to be a derivative.
    """
    nodes = [node for node in graph.nodes if node.phase != "update"]
    weights = [(x.value.like, x.value) for x in graph.leaves if x.kind == "upstream"]
    claimed = [
        (result.like, _unscaled(result.value))
        for result in graph.results
        if result.role in ("grad", "input_grad") and result.like and is_float(result.like.dtype)
    ]
    forward = [node for node in nodes if node.phase == "forward"]
    adjoints = {node.adjoint.forward: node.adjoint for node in nodes if node.adjoint}
    # An input that by convention gets no gradient is held still. Other conventions have no judge.
    if not (weights and claimed) or any(x.op.conventional and _departs(x) for x in forward):
        return None
    rng = np.random.default_rng([seed, 2])  # a stream that no data is drawn from
    values = {
        x.value: np.asarray(rng.standard_normal(x.value.shape))
        if x.kind == "upstream"
        else reference.wide(x.load())
        for x in graph.leaves
    }
    for x, _ in claimed:
        # 16-bit values often cancel or tie exactly, where a gradient may be a convention.
        if x.dtype.itemsize == 2 and x in values:
            values[x] = np.asarray(values[x] * rng.uniform(1 - 1e-3, 1, x.shape))
    with np.errstate(all="ignore"):
        for node in nodes:
            found = reference.evaluate(node, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, found))
        whole = _Function(forward, [(x, w) for x, w in weights if x], claimed)
        verdict, numbers = _judge(whole, values, rng)
        if verdict != "wrong":
            return verdict == "right"
        for node, part in _parts(adjoints, values):
            verdict, own = _judge(part, values, rng)
            if verdict == "wrong":
                raise _mismatch(f"The gradient of {node}", node.owner, own)
    raise _mismatch("The gradient of the network", "", numbers)


def _departs(node: Node) -> bool:
    """Whether an input gets a gradient that is not meant to be its derivative."""
    upstream = [Value(x.shape, x.dtype) if is_float(x.dtype) else None for x in node.outputs[:1]]
    upstream += [None] * (len(node.outputs) - 1)
    try:
        with Graph():
            found = node.op.gradient(*node.inputs, *node.outputs, *upstream)
    except Unsupported:
        return False
    gradients = found if isinstance(found, tuple | list) else [found]
    return any(x for index, x in enumerate(gradients) if index in node.op.conventional)


def _unscaled(gradient: Value) -> Value:
    node = gradient.node
    return node.inputs[0] if node and node.kind == "MeanOverCopies" else gradient


def _parts(adjoints: Mapping[Node, Adjoint], values: Arrays) -> Iterator[tuple[Node, _Function]]:
    """Each forward node by itself, last first, with the gradients that the graph has kept."""
    for node, adjoint in adjoints.items():
        upstream = [(x, dx) for x, dx in zip(node.outputs, adjoint.upstream) if dx]
        pairs = list(zip(node.inputs, adjoint.gradients))
        lost = {x for x, dx in pairs if dx and dx not in values}
        if all(dx in values for _, dx in upstream):
            yield (
                node,
                _Function([node], upstream, [(x, dx) for x, dx in pairs if dx and x not in lost]),
            )


def _judge(function: _Function, values: Arrays, rng: np.random.Generator) -> _Verdict:
    """Each large input is judged by itself, since its gradient could hide behind the others'."""
    small, found = {}, []
    for x, gradient in function.gradients:
        along, typical = rng.standard_normal(x.shape), float(np.abs(values[x]).mean())
        # It leads uphill, so that the slope's terms do not cancel and hide an error of scale.
        along = np.where(values[gradient] * along < 0, -along, along)
        if _LARGE < typical < np.inf:
            found.append(_sharpest(function, values, {x: along}, typical))
        else:
            small[x] = along
    if small or not found:
        found.append(_sharpest(function, values, small, 1))
    return min(found, key=lambda verdict: _VERDICTS.index(verdict[0]))


def _sharpest(function: _Function, values: Arrays, directions: Arrays, typical: float) -> _Verdict:
    """Steps grow only while rounding blurs them, since long ones may cross a Round's stairs."""
    verdict, stretch = _along(function, values, directions, typical), 1.0
    while verdict[0] in ("blurred", "faint") and stretch <= typical:
        stretch *= 100
        longer = {x: along * stretch for x, along in directions.items()}
        if (found := _along(function, values, longer, typical / stretch))[0] == "unknown":
            break
        verdict = found
    return verdict


def _along(function: _Function, values: Arrays, directions: Arrays, span: float) -> _Verdict:
    """The verdict on one direction, whose elements are `span` times smaller than their inputs."""
    terms = [values[slope] * directions[x] for x, slope in function.gradients if x in directions]
    claimed = float(sum([term.sum() for term in terms]))
    size = float(sum([np.abs(term).sum() for term in terms]))
    weights = [values[weight] for _, weight in function.upstream]
    centre = [values[x] for x, _ in function.upstream]
    height = float(sum([np.abs(x * weight).sum() for x, weight in zip(centre, weights)]))
    # In a network, a branch that is not taken can rightly put NaN into a gradient.
    if not (terms and np.isfinite(height) and (np.isfinite(size) or len(function.nodes) == 1)):
        return "unknown", (claimed, np.nan)

    def rise(step: float) -> float:
        moved = {x: np.asarray(values[x] + step * along) for x, along in directions.items()}
        for node in function.nodes:
            held = node.op.conventional
            inputs = [
                values[x] if index in held else moved.get(x, values[x])
                for index, x in enumerate(node.inputs)
            ]
            moved.update(zip(node.outputs, reference.evaluate(node, inputs)))
        changes = [moved.get(x, values[x]) - values[x] for x, _ in function.upstream]
        return float(sum([(change * weight).sum() for change, weight in zip(changes, weights)]))

    slopes, bends, agrees = [], [], False
    for step in _STEPS:
        right, left = rise(step) / step, -rise(-step) / step
        slopes.append((right + left) / 2)
        bends.append(right - left)
        allowed = _CLOSE * size + _NOISE * height / step
        if abs(slopes[-1] - claimed) <= allowed < np.inf:
            flat = slopes[-1] == size == 0 and _NOISE * span <= _SHARP * step
            if flat or allowed <= _SHARP * size:
                return "right", (claimed, slopes[-1])
            agrees = True
    # Terms that cancel inside the network leave more noise than its outputs' height suggests.
    noise = _NOISE * (100 if len(function.nodes) > 1 else 1)
    # A smooth function's bend is proportional to the step. What is left of it comes from a kink.
    kink = abs(bends[0] - bends[1] * _STEPS[0] / _STEPS[1])
    scatter, sharp = np.ptp(slopes), _SHARP * abs(slopes[0])
    doubt = scatter + kink + noise * height / _STEPS[0]
    # Large inputs can cancel too, unseen. That is ruled out where all steps give one slope.
    floor = _CLOSE * max([float(np.abs(values[x]).max()) for x, _ in function.gradients])
    if scatter < sharp:
        floor = min(floor, sharp)
    if agrees:
        verdict = "faint"
    elif not np.isfinite(size):
        verdict = "wrong" if doubt < sharp else "unknown"
    elif abs(slopes[0] - claimed) > 20 * doubt + floor:
        verdict = "wrong"
    else:
        verdict = "blurred" if scatter <= _NOISE * height / min(_STEPS) else "unknown"
    return verdict, (claimed, slopes[0])


def _mismatch(what: str, operator: str, numbers: tuple[float, float]) -> Mismatch:
    cause = "it is not the derivative of the forward pass"
    return Mismatch(
        f"{what} is wrong with or without sharding: {cause}. Along a random direction its slope "
        f"is {numbers[0]:.9g}, and finite differences give {numbers[1]:.9g}.",
        operator=operator,
        phase="backward",
        step=1,
        cause=cause,
    )
