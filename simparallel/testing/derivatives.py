"""Judges a graph's gradients by finite differences, since both runs share the gradient rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from simparallel import reference
from simparallel.dtypes import is_float
from simparallel.errors import Mismatch, Unsupported
from simparallel.graph import Adjoint, Graph, Node, Value
from simparallel.host.types import Array

# Central differences err by about step**2 from curvature and 1e-16 / step from rounding. A
# gradient is wrong only if the steps agree with each other and none agrees with it.
_STEPS = (1e-6, 1e-5, 1e-7)
_CLOSE, _NOISE = 1e-6, 1e-14
# A slope counts as measured if it is known to this share of its size.
_SHARP = 1e-3
# The steps suit tensors whose elements are typically between these sizes.
_TINY, _LARGE = 1e-3, 10.0
# An input with less than this share of the slope could hide behind the others.
_SHARE = 1e-2
# A function that seems flat is moved this far too, relative to its input.
_FAR = 1e-2
# A second opinion is taken at inputs that differ by this share.
_NEARBY = 1e-3
# Of several inputs' verdicts the first of these stands. Rounding leaves one "blurred".
_VERDICTS = ("wrong", "unknown", "blurred", "right")

Arrays = Mapping[Value, Array]
# A verdict, with the claimed and the measured slope.
_Verdict = tuple[str, tuple[float, float]]


class _Function(NamedTuple):
    """The sum of `outputs` times their upstream gradients, and its claimed gradients."""

    nodes: Sequence[Node]
    upstream: Sequence[tuple[Value, Value]]
    gradients: Sequence[tuple[Value, Value]]
    # How far rounding moves the claimed gradients, where that has been measured.
    errors: Arrays


def compare_with_differences(graph: Graph, seed: int = 0) -> bool | None:
    """Raises Mismatch for a gradient that is not the derivative.

    True if every input's gradient is confirmed, False if differences cannot tell, and None if no
    gradient claims to be a derivative.
    """
    nodes = [node for node in graph.nodes if node.phase != "update"]
    forward = [node for node in nodes if node.phase == "forward"]
    # A forward node that takes an upstream gradient multiplies it by a `sens` or a loss scale.
    scaled = {x: node.outputs[0] for node in forward for x in node.inputs}
    upstream = [x.value for x in graph.leaves if x.kind == "upstream"]
    weights = [(x.like, scaled.get(x, x)) for x in upstream]
    claimed = [
        (result.like, result.value)
        for result in graph.results
        if result.role in ("grad", "input_grad") and result.like and is_float(result.like.dtype)
    ]
    adjoints = {node.adjoint.forward: node.adjoint for node in nodes if node.adjoint}
    # An input that by convention gets no gradient is held still. Other conventions have no judge.
    if not (weights and claimed) or any(x.op.conventional and _departs(x) for x in forward):
        return None
    rng = np.random.default_rng([seed, 2])  # a stream that no data is drawn from
    leaves = {
        x.value: np.asarray(rng.standard_normal(x.value.shape))
        if x.kind == "upstream"
        else reference.wide(x.load())
        for x in graph.leaves
    }
    whole = _Function(forward, [(x, w) for x, w in weights if x], claimed, {})
    with np.errstate(all="ignore"):
        verdict, _ = _judge(whole, _evaluated(nodes, leaves), rng)
        if verdict != "wrong":
            return verdict == "right"
        # At an exact tie or zero a gradient is a convention. A wrong one is wrong nearby too.
        leaves |= {x: _nearby(leaves[x], rng) for x, _ in claimed if x in leaves}
        values = _evaluated(nodes, leaves)
        shaken = _evaluated(nodes, leaves, rng)
        errors = {x: np.abs(shaken[x] - values[x]) for x in values if is_float(x.dtype)}
        verdict, numbers = _judge(whole._replace(errors=errors), values, rng)
        if verdict != "wrong":
            return verdict == "right"
        for node, part in _parts(adjoints, values):
            verdict, own = _judge(part._replace(errors=errors), values, rng)
            if verdict == "wrong":
                raise _mismatch(f"The gradient of {node}", node.owner, own)
    raise _mismatch("The gradient of the network", "", numbers)


def _nearby(array: Array, rng: np.random.Generator) -> Array:
    share = rng.uniform(_NEARBY / 2, _NEARBY, array.shape)
    return np.where(array == 0, share, array * (1 - share))


def _evaluated(
    nodes: Sequence[Node], leaves: Arrays, shake: np.random.Generator | None = None
) -> Arrays:
    """Every value. With `shake`, each operator errs a little, as rounding could make it."""
    values = dict(leaves)
    for node in nodes:
        found = reference.evaluate(node, [values[value] for value in node.inputs])
        for value, array in zip(node.outputs, found):
            if shake and is_float(value.dtype) and not node.op.exact:
                array = np.asarray(array * (1 + _NOISE * shake.uniform(-1, 1, array.shape)))
            values[value] = array
    return values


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


def _parts(adjoints: Mapping[Node, Adjoint], values: Arrays) -> Iterator[tuple[Node, _Function]]:
    """Each forward node by itself, last first, with the gradients that the graph has kept."""
    for node, adjoint in adjoints.items():
        upstream = [(x, dx) for x, dx in zip(node.outputs, adjoint.upstream) if dx]
        pairs = list(zip(node.inputs, adjoint.gradients))
        lost = {x for x, dx in pairs if dx and dx not in values}
        if all(dx in values for _, dx in upstream):
            kept = [(x, dx) for x, dx in pairs if dx and x not in lost]
            yield node, _Function([node], upstream, kept, {})


def _judge(function: _Function, values: Arrays, rng: np.random.Generator) -> _Verdict:
    """An input whose gradient could hide behind the others' is judged by itself."""
    small, found = {}, []
    for x, gradient in function.gradients:
        along, typical = rng.standard_normal(x.shape), float(np.abs(values[x]).mean())
        # It leads uphill, so that the slope's terms do not cancel and hide an error of scale.
        along = np.where(values[gradient] * along < 0, -along, along)
        if _LARGE < typical < np.inf:
            found.append(_sharpest(function, values, {x: along}, typical))
        elif 0 < typical < _TINY:
            # The usual steps pass over such an input's whole range, so they can only confirm.
            own = _along(function, values, {x: along * typical}, 1)
            usual = _along(function, values, {x: along}, 1)
            found.append(usual if (own[0], usual[0]) == ("blurred", "right") else own)
        else:
            small[x] = along
    sizes = _sizes(function, values, small)
    for x in [x for x, size in sizes.items() if size < _SHARE * sum(sizes.values())]:
        found.append(_sharpest(function, values, {x: small.pop(x)}, 1))
    if small or not found:
        found.append(_sharpest(function, values, small, 1))
    return min(found, key=lambda verdict: _VERDICTS.index(verdict[0]))


def _sizes(function: _Function, values: Arrays, directions: Arrays) -> dict[Value, float]:
    """The sum of the absolute terms of each input's claimed slope."""
    sizes = dict.fromkeys(directions, 0.0)
    for x, slope in function.gradients:
        if x in directions:
            sizes[x] += float(np.abs(values[slope] * directions[x]).sum())
    return sizes


def _sharpest(function: _Function, values: Arrays, directions: Arrays, typical: float) -> _Verdict:
    """Steps grow only while rounding blurs them, since long ones may cross a Round's stairs."""
    verdict, stretch = _along(function, values, directions, typical), 1.0
    while verdict[0] == "blurred" and stretch <= typical:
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
    sizes = _sizes(function, values, directions).values()
    size = sum(sizes)
    weights = [values[weight] for _, weight in function.upstream]
    centre = [values[x] for x, _ in function.upstream]
    height = float(sum([np.abs(x * weight).sum() for x, weight in zip(centre, weights)]))
    # An infinite input, or in a network a branch that is not taken, rightly puts NaN in a gradient.
    if not (terms and np.isfinite(height)) or (
        not np.isfinite(size) and not _is_bare(function, values)
    ):
        return "unknown", (claimed, np.nan)

    def rise(step: float) -> Array:
        """Each term's change."""
        moved = _moved(function, values, directions, step)
        changes = [moved.get(x, values[x]) - values[x] for x, _ in function.upstream]
        terms = [np.ravel(x * weight) for x, weight in zip(changes, weights)]
        return np.concatenate(terms) if terms else np.empty(0)

    slopes, bends, agrees = [], [], False
    for step in _STEPS:
        right, left = rise(step) / step, -rise(-step) / step
        slopes.append(float((right + left).sum()) / 2)
        bends.append(right - left)
        allowed = _CLOSE * size + _NOISE * height / step
        if abs(slopes[-1] - claimed) <= allowed < np.inf:
            flat = slopes[-1] == size == 0 and _NOISE * span <= _SHARP * step
            # A slope that rounding swallows shows over a longer way. A stair shows far more.
            flat = flat and not 0 < np.abs(rise(_FAR * span)).sum() <= allowed * _FAR * span
            if flat or allowed <= _SHARP * min(sizes):
                return "right", (claimed, slopes[-1])
            agrees = True
    # Terms that cancel inside the network leave more noise than its outputs' height suggests.
    noise = _NOISE * (100 if len(function.nodes) > 1 else 1)
    # A smooth function's bend is proportional to the step. What is left of it comes from a kink.
    kink = np.abs(bends[0] - bends[1] * _STEPS[0] / _STEPS[1]).sum()
    scatter, sharp = np.ptp(slopes), _SHARP * abs(slopes[0])
    doubt = scatter + kink + noise * height / _STEPS[0]
    # A gradient's own terms can cancel, as those of 1 - tanh(x)**2 do far from 0.
    for x, slope in function.gradients:
        if x in directions and slope in function.errors:
            doubt += np.nansum(function.errors[slope] * np.abs(directions[x]))
    # Large inputs can cancel too, unseen. That is ruled out where all steps give one slope.
    floor = _CLOSE * max([float(np.abs(values[x]).max()) for x, _ in function.gradients])
    if scatter < sharp:
        floor = min(floor, sharp)
    if agrees:
        verdict = "blurred"
    elif not np.isfinite(size):
        verdict = "wrong" if doubt < sharp else "unknown"
    elif abs(slopes[0] - claimed) > 20 * doubt + floor:
        # A function that jumps within each step, as a huge remainder does, has no slope to measure.
        heights = np.concatenate([np.abs(x * w).ravel() for x, w in zip(centre, weights)] or [[]])
        rounding = noise * heights[np.any(bends, 0)].sum() / min(_STEPS)
        jumps = scatter > max(10 * sharp, rounding)
        verdict = "unknown" if jumps or _climbs(function, values, directions) else "wrong"
    else:
        verdict = "blurred" if scatter <= _NOISE * height / min(_STEPS) else "unknown"
    return verdict, (claimed, slopes[0])


def _moved(function: _Function, values: Arrays, directions: Arrays, step: float) -> Arrays:
    """The inputs after a step, and every result of them."""
    moved = {x: np.asarray(values[x] + step * along) for x, along in directions.items()}
    for node in function.nodes:
        held = node.op.conventional
        inputs = [
            values[x] if index in held else moved.get(x, values[x])
            for index, x in enumerate(node.inputs)
        ]
        moved.update(zip(node.outputs, reference.evaluate(node, inputs)))
    return moved


def _climbs(function: _Function, values: Arrays, directions: Arrays) -> bool:
    """Whether a step takes a tensor from whole numbers to others. Many stairs look like a slope."""
    return any(
        is_float(x.dtype)
        and (array != values[x]).any()
        and not (np.modf(array)[0].any() or np.modf(values[x])[0].any())
        for x, array in _moved(function, values, directions, _STEPS[0]).items()
        if x not in directions
    )


def _is_bare(function: _Function, values: Arrays) -> bool:
    """Whether it is one operator, on finite inputs."""
    inputs = [values[x] for node in function.nodes for x in node.inputs]
    return len(function.nodes) == 1 and all(np.isfinite(x).all() for x in inputs)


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
