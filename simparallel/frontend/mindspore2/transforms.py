"""`jit`, `grad` and `value_and_grad`: functions of functions, which are sharded as cells are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from simparallel.errors import Unsupported
from simparallel.frontend import context, launch
from simparallel.frontend.calling import Caller
from simparallel.frontend.cell import Cell
from simparallel.frontend.grad import differentiate, frozen_among, traced_call
from simparallel.frontend.options import require_known
from simparallel.operators.base import int_tuple
from simparallel.planner import Settings
from simparallel.tracing import closure, release
from simparallel.tracing.job import Job, flatten, is_data
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, as_tensor
from simparallel.tracing.tracer import Tracer, active

__all__ = ["JitConfig", "grad", "jit", "jit_class", "lazy_inline", "value_and_grad"]

Function = Callable[..., Any]
# They steer MindSpore's compiler, and change no result.
_JIT_OPTIONS = """
    backend capture_mode compile_once disable_format_transform dynamic exec_order fullgraph
    ge_options hash_args infer_boost jit_config jit_level mode
"""


def _settings() -> Settings:
    with launch.reporting():
        return launch.valid(context._settings())


def jit(function: Function | None = None, **options: Any) -> Any:
    """Trace a function once for each form of its arguments. Its state stays sharded meanwhile."""
    require_known("jit", options, ["input_signature", *_JIT_OPTIONS.split()])
    if function is None:
        return functools.partial(jit, **options)
    caller, signature = Caller(), options.get("input_signature", ())
    declared = (signature,) if isinstance(signature, Tensor) else tuple(signature or ())

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        with release.compiling():
            if tracer := active():
                tracer.cells += [x for x in args[:1] if isinstance(x, Cell)]  # that of a method
                return function(*args, **kwargs)
            settings = _settings()
            if declared and not kwargs:
                held = args[:1] if len(args) > len(declared) else ()  # a method's self
                caller.check_other_sizes(Job(compiled, args, settings), (*held, *declared))
            return caller.call_nested(compiled, args, kwargs, settings, reuse=True)

    return compiled


class GradientCalls:
    """The calls of a gradient function outside any trace.

    In PyNative mode each sees what the free variables of `fn` hold by then. So there a trace serves
    another call only if all that `fn` reaches is known, and is unchanged.
    """

    def __init__(self, fn: Function) -> None:
        self._fn, self._caller = fn, Caller()
        self._traced_with: list[Any] | None = None

    def call(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(self._caller.call_nested, function, args, kwargs, _settings())
        if context._compiles():
            with release.compiling():
                return run(reuse=True)
        roots = [
            self._fn,
            context.get_context("device_target"),
            *[x for x in flatten((args, kwargs)) if not is_data(x)],
        ]
        before = closure.reach(roots)
        if not closure.same(before, self._traced_with):
            self._caller.settle()
        self._traced_with, effects = None, closure.effects(before)
        found = run(reuse=before is not None)
        if closure.same(before, closure.reach(roots)) and effects == closure.effects(before):
            self._traced_with = before
        return found


def value_and_grad(
    fn: Function,
    grad_position: Any = 0,
    weights: Any = None,
    has_aux: bool = False,
    return_ids: bool = False,
) -> Function:
    """A function that gives `fn`'s outputs, and the gradients of inputs, of weights or of both.

    With `has_aux`, only the first output is differentiated.
    """
    if return_ids:
        raise Unsupported("return_ids=True is not supported.")
    if grad_position is None and weights is None:
        raise ValueError("grad_position and weights cannot both be None.")
    positions = [] if grad_position is None else list(int_tuple(grad_position, "grad_position"))
    listed = [weights] if isinstance(weights, Parameter) else list(weights or ())
    if not all(isinstance(weight, Parameter) for weight in listed):
        raise TypeError("weights must be Parameters, such as net.trainable_params().")
    calls = GradientCalls(fn)

    def traced(tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = tuple(map(as_tensor, args))
        for position in positions:
            if position >= len(args) or not isinstance(args[position], Tensor):
                raise TypeError(f"grad_position {position} names no tensor among the arguments.")
        call = traced_call(
            tracer, functools.partial(fn, **kwargs) if kwargs else fn, args, positions
        )
        output = call.output
        if has_aux and not (isinstance(output, tuple | list) and len(output) > 1):
            raise ValueError("With has_aux=True the function must return more than one output.")
        loss = call._replace(output=output[0]) if has_aux else call
        of_inputs, of_weights = differentiate(
            tracer, loss, positions, listed, frozen=frozen_among(listed)
        )
        found = []
        if grad_position is not None:
            found.append(of_inputs[0] if len(positions) == 1 else of_inputs)
        if weights is not None:
            found.append(of_weights[0] if isinstance(weights, Parameter) else of_weights)
        return output, found[0] if len(found) == 1 else tuple(found)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        if tracer := active():
            return traced(tracer, args, kwargs)
        return calls.call(gradient, args, kwargs)

    return gradient


def grad(
    fn: Function,
    grad_position: Any = 0,
    weights: Any = None,
    has_aux: bool = False,
    return_ids: bool = False,
) -> Function:
    """`value_and_grad` without the value. With `has_aux`, the other outputs follow."""
    both = value_and_grad(fn, grad_position, weights, has_aux, return_ids)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        output, gradients = both(*args, **kwargs)
        return (gradients, tuple(output[1:])) if has_aux else gradients

    return gradient


def lazy_inline(fn: Function | None = None, attrs: Any = None, policy: Any = None) -> Any:
    """Accepted without effect: reusing a cell's graph only shortens a compilation."""
    return lazy_inline if fn is None else fn


def jit_class(cls: type) -> type:
    """Accepted without effect: a trace runs any Python."""
    return cls


class JitConfig:
    """Accepted without effect: it steers MindSpore's compiler."""

    def __init__(self, *args: Any, **options: Any) -> None:
        known = "debug_level exc_mode infer_boost jit_level jit_syntax_level"
        require_known("JitConfig", options, known.split())
