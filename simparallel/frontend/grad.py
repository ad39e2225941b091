"""GradOperation: gradients taken while a network is being traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simparallel import autodiff
from simparallel.frontend import launch
from simparallel.frontend.job import flatten
from simparallel.frontend.parameter import Parameter
from simparallel.frontend.tensor import Tensor
from simparallel.frontend.tracer import Call, Tracer, active
from simparallel.graph import Result, Spec, Value
from simparallel.graph.dtypes import is_float
from simparallel.operators.shape import Cast, Identity, Reshape, filled
from simparallel.operators.state import MeanOverCopies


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

        def gradient(*args: Any) -> Any:
            tracer = active()
            if tracer is None:
                return launch.run_alone(gradient, *args)
            args, sens = (args[:-1], args[-1]) if self.sens_param else (args, None)
            call = traced_call(tracer, fn, args)
            positions = [i for i, x in enumerate(call.args) if isinstance(x, Tensor)]
            positions = positions[: None if self.get_all else 0 if self.get_by_list else 1]
            listed = list(flatten(weights)) if self.get_by_list else []
            of_inputs, of_weights = differentiate(tracer, call, positions, listed, sens)
            if self.get_by_list:
                return (of_inputs, of_weights) if self.get_all else of_weights
            return of_inputs if self.get_all or not of_inputs else of_inputs[0]

        return gradient


def traced_call(tracer: Tracer, fn: Callable[..., Any], args: Sequence[Any]) -> Call:
    """The call `fn(*args)`. One just made is reused, or BatchNorm would update twice."""
    graph = tracer.graph
    args = [Tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    values = [x._lift(tracer, True) for x in args if isinstance(x, Tensor)]
    distinct = len(set(values)) == len(values)
    _, last = tracer.calls.pop(id(fn), (None, None))
    if last and last.writes == graph.writes and list(map(id, last.args)) == list(map(id, args)):
        return last
    if not distinct or any(isinstance(x, Parameter) for x in args):
        args = [
            Tensor._traced(Identity()(x._lift(tracer)), tracer) if isinstance(x, Tensor) else x
            for x in args
        ]
    start = len(graph.nodes)
    output = fn(*args)
    tracer.calls.pop(id(fn), None)
    return Call(tuple(args), output, start, len(graph.nodes), graph.writes)


def differentiate(
    tracer: Tracer,
    call: Call,
    positions: Sequence[int],
    weights: Sequence[Parameter],
    sens: Any = None,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The gradients of a call's inputs at `positions`, and of `weights`. Both become results."""
    graph, nodes = tracer.graph, tracer.graph.nodes[call.start : call.stop]
    outputs = [x._lift(tracer) for x in flatten(call.output) if isinstance(x, Tensor)]
    given = [None] * len(outputs) if sens is None else list(flatten(sens))
    if len(given) != len(outputs):
        raise ValueError(f"sens has {len(given)} tensors, but the network returns {len(outputs)}.")
    seeds = [(x, _seed(tracer, x, s)) for x, s in zip(outputs, given) if is_float(x.dtype)]
    inputs = [call.args[position]._lift(tracer, True) for position in positions]
    held = [graph.state_of(weight) for weight in weights]
    sources = [[value] for value in inputs] + [graph.versions[weight.name] for weight in weights]
    found = autodiff.gradients(graph, nodes, seeds, sources)
    of_inputs, of_weights = found[: len(inputs)], found[len(inputs) :]
    if tracer.settings.gradients_mean and tracer.settings.partitions:
        of_weights = [_mean_over_copies(tracer, *three) for three in zip(weights, held, of_weights)]
    graph.results += [Result("input_grad", *three) for three in zip(positions, of_inputs, inputs)]
    graph.results += [Result("grad", w.name, g, x) for w, g, x in zip(weights, of_weights, held)]
    return (
        tuple([Tensor._traced(value, tracer) for value in of_inputs]),
        tuple([Tensor._traced(value, tracer) for value in of_weights]),
    )


def _seed(tracer: Tracer, output: Value, sens: Any) -> Value:
    graph = tracer.graph
    if isinstance(sens, Tensor | np.ndarray):
        seed = Cast(output.dtype)(
            (Tensor(sens) if isinstance(sens, np.ndarray) else sens)._lift(tracer)
        )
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
    spec = Spec(output.shape, output.dtype)
    weights = graph.leaf("upstream", "upstream", spec, lambda: np.ones(*spec))
    weights.like = output
    return weights if seed is None else weights * seed


def _mean_over_copies(tracer: Tracer, weight: Parameter, held: Value, gradient: Value) -> Value:
    graph = tracer.graph
    phase, graph.phase, graph.label = graph.phase, "backward", f"gradients_mean({weight.name})"
    mean: Value = MeanOverCopies()(gradient)
    graph.phase, graph.label, mean.like = phase, "", held
    return mean
