"""Operators with "interleaved_parallel" in their layouts, which run once for each turn.

So each turn has its own collectives. The turns' results are joined, unless the next operator takes
the same turns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from simparallel.dtypes import FLOAT32
from simparallel.errors import StrategyError, Unsupported
from simparallel.frontend.layouts import Interleaved, Turns
from simparallel.graph import Rule, Spec, Value
from simparallel.host.sites import show_site, user_site
from simparallel.layout import Layout
from simparallel.operators import Operator
from simparallel.operators.joining import Concat, Split
from simparallel.operators.shape import Reshape
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, as_tensor
from simparallel.tracing.tracer import Tracer
from simparallel.tracing.values import tensor_of, used_value

# Beside the element-wise operators.
_KINDS = """
    BatchMatMul Cast Identity LayerNorm LogSoftmax MatMul RmsNorm SiLU Softmax Split Swiglu
    Transpose
"""


def in_turns(
    tracer: Tracer,
    op: Operator,
    args: Sequence[Any],
    layouts: tuple[Sequence[Layout], Sequence[Layout]],
    once: Callable[[tuple[Any, ...]], Any],
) -> Any:
    """`once(args)` for each turn, joined. `layouts` has those of the inputs and of the outputs."""
    args = list(map(as_tensor, args))
    places = [index for index, x in enumerate(args) if isinstance(x, Tensor) and x.ndim]
    given = [x for x in layouts[0] if x.dims]
    if [args[index].ndim for index in places] != [len(x.dims) for x in given]:
        return once(tuple(args))  # which the planner refuses
    if type(op).__name__ not in _KINDS.split() and not hasattr(op, "arity"):
        raise Unsupported(f"'interleaved_parallel' is not supported for {type(op).__name__}.")
    specs = [Spec(x.shape, x.dtype) if isinstance(x, Tensor) else Spec((), FLOAT32) for x in args]
    rule, by_place = op.rule(*specs), dict(zip(places, given))
    rule.bind(specs)
    letter, turns = _agreed(op, rule, by_place)
    of_outputs = [turns._replace(dim=letters.index(letter)) for letters in rule.outputs]
    for wanted, natural in zip(layouts[1], of_outputs):
        if getattr(wanted, "turns", None) != natural:
            raise _refusal(op, "out_strategy", "must leave its output in the turns of its input")
    if (count := tracer.turns or turns.count) != turns.count:
        reason = f"has {turns.count} turns, but an earlier operator has {count}"
        raise _refusal(op, "interleave-count", reason)
    tracer.turns = count
    parts = {}
    for place, layout in by_place.items():
        if isinstance(layout, Interleaved):
            if isinstance(args[place], Parameter):
                reason = f"cannot interleave the parameter {args[place].name!r}"
                raise _refusal(op, "interleave-parameter", reason)
            parts[place] = _parts(tracer, used_value(args[place]), layout.turns)
    results = [
        once(tuple([tensor_of(parts[i][turn]) if i in parts else x for i, x in enumerate(args)]))
        for turn in range(count)
    ]
    if isinstance(results[0], Tensor):
        return _joined(tracer, results, of_outputs[0])
    return tuple([_joined(tracer, x, each) for x, each in zip(zip(*results), of_outputs)])


def _refusal(op: Operator, rule: str, reason: str) -> StrategyError:
    kind = type(op).__name__
    message = f"{kind}{show_site(user_site())} {reason} (rule {rule})."
    return StrategyError(message, rule=rule, operator=kind)


def _agreed(op: Operator, rule: Rule, layouts: dict[int, Layout]) -> tuple[str, Turns]:
    """The one factor that the inputs interleave, and how."""
    interleaved = {place: x for place, x in layouts.items() if isinstance(x, Interleaved)}
    if not interleaved:
        raise _refusal(op, "out_strategy", "cannot interleave its output alone")
    first = min(interleaved)
    turns = interleaved[first].turns
    letter, ways = rule.inputs[first][turns.dim], interleaved[first].splits[turns.dim]
    if (size := rule.sizes[letter]) % (ways * turns.count):
        reason = f"cannot cut a size of {size} into {turns.count} turns that are split {ways} ways"
        raise _refusal(op, "G3", reason)
    worked_along = letter in (*rule.whole, *rule.coupled, *rule.tied)
    of_weight = first > 0 and not hasattr(op, "arity")
    if worked_along or of_weight or any(letter not in letters for letters in rule.outputs):
        reason = (
            f"cannot interleave dimension {turns.dim} of input {first}: it is none of the batch"
        )
        raise _refusal(op, "interleave-axis", reason)
    for place, layout in layouts.items():
        letters = rule.inputs[place]
        expected = turns._replace(dim=letters.index(letter)) if letter in letters else None
        if getattr(layout, "turns", None) != expected:
            reason = f"needs matching dimensions of inputs {first} and {place} interleaved alike"
            raise _refusal(op, "layout-agreement", reason)
    return letter, turns


def _resized(x: Value, dim: int, *sizes: int, dims: int = 1) -> Value:
    """With other sizes in place of so many dimensions."""
    found: Value = Reshape((*x.shape[:dim], *sizes, *x.shape[dim + dims :]))(x)
    return found


def _parts(tracer: Tracer, whole: Value, turns: Turns) -> Sequence[Value]:
    """What each turn takes of a tensor."""
    if (whole, turns) in tracer.parts:
        return tracer.parts[whole, turns]
    dim, blocks, count = turns
    parts = Split(dim + 1, count)(_resized(whole, dim, blocks, count, -1))
    parts[0].node.follows = True
    return [_resized(part, dim, -1, dims=3) for part in parts]


def _joined(tracer: Tracer, results: Sequence[Tensor], turns: Turns) -> Tensor:
    parts, (dim, blocks, _) = list(map(used_value, results)), turns
    stacked = Concat(dim + 1)(*[_resized(part, dim, blocks, 1, -1) for part in parts])
    stacked.node.follows = True
    whole = _resized(stacked, dim, -1, dims=3)
    tracer.parts[whole, turns] = parts
    return tensor_of(whole)
