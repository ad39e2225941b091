"""GradOperation: gradients taken while a network is being traced."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from simparallel import autodiff
from simparallel.dtypes import INT32, is_float
from simparallel.frontend import context, launch
from simparallel.frontend.cell import Cell
from simparallel.graph import Graph, Result, Spec, Value
from simparallel.operators.shape import Cast, Identity, Reshape, filled
from simparallel.operators.state import MeanOverCopies
from simparallel.tracing import release
from simparallel.tracing.job import flatten
from simparallel.tracing.parameter import Parameter
from simparallel.tracing.tensor import Tensor, as_tensor, before_writes, lift, mark_views, traced
from simparallel.tracing.tracer import TracedCall, Tracer, active
from simparallel.tracing.values import tracing


class GradOperation:
    """Makes the gradient function of a network.

    It gives the gradient of the first input, of all inputs (`get_all`), or of a list of weights
    (`get_by_list`). With `sens_param` its last argument is the upstream gradient.
    """

    def __init__(
        self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False
    ) -> None:
        if not all(isinstance(flag, bool) for flag in (get_all, get_by_list, sens_param)):
            raise TypeError("GradOperation's get_all, get_by_list and sens_param must be bools.")
        self.get_all, self.get_by_list, self.sens_param = get_all, get_by_list, sens_param

    def __call__(self, fn: Callable[..., Any], weights: Any = None) -> Callable[..., Any]:
        if self.get_by_list and weights is None:
            raise TypeError(
                "GradOperation(get_by_list=True) needs the weights as its second argument."
            )
        listed = list(flatten(weights)) if self.get_by_list else []
        for weight in listed:
            if not isinstance(weight, Parameter):
                raise TypeError(
                    "GradOperation's weights are Parameters, such as net.trainable_params(), not "
                    f"{type(weight).__name__}."
                )

        def gradient(*args: Any) -> Any:
            tracer = active()
            if tracer is None:
                return launch.run_alone(gradient, *args)
            args, sens = (args[:-1], args[-1]) if self.sens_param else (args, None)
            args = tuple(map(as_tensor, args))
            positions = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
            if not self.get_all:
                positions = [] if self.get_by_list else positions[:1]
            call = traced_call(tracer, fn, args, positions)
            of_inputs, of_weights = differentiate(
                tracer, call, positions, listed, sens, frozen=frozen_among(listed)
            )
            if self.get_by_list:
                return (of_inputs, of_weights) if self.get_all else of_weights
            return of_inputs if self.get_all or not of_inputs else of_inputs[0]

        return gradient


def remembered(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`fn(*args)`, kept for a gradient that follows. A cell keeps its call by itself."""
    tracer = tracing()
    graph, start = tracer.graph, len(tracer.graph.nodes)
    output = fn(*args)
    tracer.calls[id(fn)] = (
        fn,
        TracedCall(tuple(args), output, start, len(graph.nodes), graph.writes),
    )
    return output


def traced_call(
    tracer: Tracer, fn: Callable[..., Any], args: Sequence[Any], positions: Sequence[int] = ()
) -> TracedCall:
    """The call `fn(*args)`. One just made is reused, or BatchNorm would update twice.

    An argument at `positions` that `fn` might reach in another way too is passed as a copy, so
    that its gradient counts only its uses as that argument.
    """
    graph, args = tracer.graph, list(args)
    values = {
        i: lift(x, tracer, as_stored=True) for i, x in enumerate(args) if isinstance(x, Tensor)
    }
    shared = [
        i
        for i in positions
        if not isinstance(fn, Cell)  # so it may be a closure
        or isinstance(args[i], Parameter)
        or [*values.values()].count(values[i]) > 1
    ]
    _, last = tracer.calls.pop(id(fn), (None, None))
    if last and list(map(id, last.args)) == list(map(id, args)) and _is_current(tracer, last):
        if not shared:
            return last
        _take_back_writes(graph, last)
    # A parameter's copy belongs to the call, because the parameter's own gradient passes through.
    start = len(graph.nodes) + sum(not isinstance(args[i], Parameter) for i in shared)
    for i in sorted(shared, key=lambda i: isinstance(args[i], Parameter)):
        original, args[i] = args[i], traced(Identity()(values[i]), tracer)
        mark_views(original, args[i])
    output = fn(*args)
    tracer.calls.pop(id(fn), None)
    return TracedCall(tuple(args), output, start, len(graph.nodes), graph.writes)


def _is_current(tracer: Tracer, call: TracedCall) -> bool:
    """Whether no state that a call used has been written since."""
    graph = tracer.graph
    if call.writes == graph.writes:
        return True
    tracer.link_guards()
    nodes = graph.nodes[call.start : call.stop]
    used = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    used.update(result.value for result in graph.results if result.role == "guard")
    return all(x[-1] in used or used.isdisjoint(x) for x in graph.versions.values())


def _take_back_writes(graph: Graph, call: TracedCall) -> None:
    """Let the call be traced again with the same statistics and the same random draws."""
    nodes = set(graph.nodes[call.start : call.stop])
    for versions in graph.versions.values():
        while versions[-1].node in nodes:
            versions.pop()


def frozen_among(weights: Sequence[Parameter]) -> set[str]:
    """The names of the weights whose gradient is zero, although it is asked for."""
    if not release.current.freezes_line_by_line or release.compiled.get() or context._compiles():
        return set()
    return {weight.name for weight in weights if not weight.requires_grad}


def differentiate(
    tracer: Tracer,
    call: TracedCall,
    positions: Sequence[int],
    weights: Sequence[Parameter],
    sens: Any = None,
    *,
    frozen: Container[str] = (),
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The gradients of a call's inputs at `positions`, and of `weights`. Both become results."""
    graph, nodes = tracer.graph, tracer.graph.nodes[call.start : call.stop]
    outputs = [lift(x, tracer) for x in flatten(call.output) if isinstance(x, Tensor)]
    given = [None] * len(outputs) if sens is None else list(flatten(sens))
    if len(given) != len(outputs):
        raise ValueError(f"sens has {len(given)} tensors, but the network returns {len(outputs)}.")
    seeds = [(x, _seed(tracer, x, s)) for x, s in zip(outputs, given) if is_float(x.dtype)]
    inputs = [before_writes(call.args[position], tracer, nodes) for position in positions]
    held = [graph.state_of(weight) for weight in weights]
    sources = [[value] for value in inputs]
    for weight, value in zip(weights, held):
        # Nothing depends on a new tensor, so its gradient is zero.
        sources.append([filled(value, 0)] if weight.name in frozen else graph.versions[weight.name])
    found = autodiff.gradients(graph, nodes, seeds, sources)
    of_inputs, of_weights = found[: len(inputs)], found[len(inputs) :]
    if tracer.settings.gradients_mean and tracer.settings.partitions:
        of_weights = [
            _mean_over_copies(graph, weight.name, value, gradient)
            for weight, value, gradient in zip(weights, held, of_weights)
        ]
    for position, value, gradient in zip(positions, inputs, of_inputs):
        graph.results.append(Result("input_grad", position, gradient, value))
    for weight, value, gradient in zip(weights, held, of_weights):
        graph.results.append(Result("grad", weight.name, gradient, value))
    return (
        tuple([traced(value, tracer) for value in of_inputs]),
        tuple([traced(value, tracer) for value in of_weights]),
    )


def _seed(tracer: Tracer, output: Value, sens: Any) -> Value:
    graph = tracer.graph
    if isinstance(sens, (Tensor, np.ndarray)):
        seed = Cast(output.dtype)(lift(as_tensor(sens), tracer))
        if seed.shape != output.shape:
            if seed.shape not in ((), (1,)):
                raise ValueError(f"sens has shape {seed.shape}, but the output has {output.shape}.")
            seed = filled(output, 1) * Reshape(())(seed)
    elif sens is None and tracer.upstream:
        seed = None
    else:
        seed = filled(output, 1 if sens is None else sens)
    if seed and seed.node and not seed.node.inputs:
        seed.like = output
    if not tracer.upstream:
        return seed
    load = partial(np.ones, output.shape, output.dtype)
    weights = graph.leaf("upstream", "upstream", output, load)
    weights.like = output
    return weights if seed is None else weights * seed


def _mean_over_copies(graph: Graph, name: str, parameter: Value, gradient: Value) -> Value:
    label = f"gradients_mean({name})"
    copies = graph.leaf("copies", label, Spec((), INT32), partial(np.ones, (), INT32))
    copies.like = parameter
    phase, graph.phase, graph.label = graph.phase, "backward", label
    mean: Value = MeanOverCopies()(gradient, copies)
    graph.phase, graph.label, mean.like = phase, "", parameter
    return mean
