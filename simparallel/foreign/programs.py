"""check_spmd: a hand-written per-rank program against the function that it should compute."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.checking import Report
from simparallel.checking.data import is_constant
from simparallel.errors import Inconclusive, Mismatch, Unsupported
from simparallel.foreign.expectation import Expectation, coarsest, undisturbed
from simparallel.foreign.judge import Finding, Judge
from simparallel.foreign.shards import as_shards
from simparallel.foreign.sides import Key, Operand, Sides, outputs_of, settled
from simparallel.frontend.cell import Cell
from simparallel.frontend.comm import bus_for, run_ranks
from simparallel.frontend.nn.layers import require_positive
from simparallel.frontend.parameter import UNNAMED, Parameter
from simparallel.frontend.tensor import Tensor
from simparallel.graph.dtypes import FLOAT32, FLOAT64, is_float, limits
from simparallel.host.buffers import Array
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh
from simparallel.layout.names import show_ranks
from simparallel.planner.settings import one_of
from simparallel.runtime.arrays import as_array
from simparallel.runtime.sharded import require_layout

_PHASES = {"output": "forward", "gradient": "backward", "state": "update"}


def check_spmd(
    reference: Callable[..., Any],
    function: Callable[..., Any],
    *inputs: Any,
    in_layouts: Any,
    out_layouts: Any,
    param_layouts: Mapping[str, Layout] | None = None,
    mesh: Mesh | None = None,
    optimizer: Callable[..., Any] | None = None,
    sync: Callable[..., Any] | None = None,
    steps: int = 1,
    precision: str = "float64",
    randomize: bool = True,
    seed: int = 0,
    bus: str = "simulated",
) -> Report:
    """Run `function(comm, *shards)` once per rank, and compare with `reference(*inputs)`.

    A layout of None stands for a copy on every rank. Inputs that are Tensors or Parameters have
    their gradients compared too, after `sync(comm, gradients)`; `optimizer(parameters)` makes each
    side's optimizer, whose state is compared for `steps` steps. If `reference` is a Cell,
    `function` is a Cell, its class or a function of `comm` that makes it, and gets its parameters
    from the reference's, by name and `param_layouts`.

    Floats are widened unless `precision="native"`, and constant ones, which hide faults, are
    replaced unless `randomize=False`. Raises Mismatch, CollectiveError or Inconclusive.
    """
    __tracebackhide__ = True
    require_positive(steps=steps)
    one_of("precision", precision, ("float64", "native"))
    if not (callable(reference) and callable(function)):
        raise TypeError("check_spmd takes the reference, the per-rank function, then the inputs.")
    if isinstance(function, np.ufunc):
        raise TypeError(f"The per-rank function takes comm first, which {function} does not.")
    if isinstance(in_layouts, Mapping):
        raise TypeError("in_layouts must list the layouts in the order of the inputs, not by name.")
    if isinstance(optimizer, Cell):
        raise TypeError(
            "Each rank needs an optimizer of its own, so optimizer= takes a function that makes "
            "one, such as lambda params: nn.Momentum(params, 0.1, 0.9)."
        )
    ins, outs = list(outputs_of(in_layouts).values()), outputs_of(out_layouts)
    if len(ins) != len(inputs):
        raise ValueError(f"There are {len(inputs)} inputs, but in_layouts has {len(ins)} layouts.")
    named = dict(param_layouts or {})
    mesh = _mesh_of([*ins, *outs.values(), *named.values()], mesh)
    carrier = bus_for(mesh, bus)
    operands = _Operands(mesh, np.random.default_rng(seed) if randomize else None)
    arguments = list(map(operands.argument, range(len(inputs)), inputs, ins))
    parameters = operands.parameters(reference, named)

    def out_layout(name: Any, count: int, ndim: int) -> Layout:
        if count != len(outs):
            raise ValueError(f"The reference has {count} outputs, but out_layouts has {len(outs)}.")
        if name not in outs:
            raise ValueError(f"The reference has an output {name!r}; out_layouts has {list(outs)}.")
        return outs[name] or operands.everywhere(ndim)

    float64 = precision == "float64"
    sides = Sides(
        reference,
        function,
        arguments,
        parameters,
        out_layout,
        float64,
        seed,
        steps,
        optimizer,
        sync,
    )
    _require_trainable(sides)
    for operand in sides.operands:
        carrier.require_same(operand.name, operand.array)
    arrays = [operand.array for operand in sides.operands]
    expectation = Expectation(sides.whole(undisturbed, True), sides.whole, arrays)
    results = dict(zip(sorted(mesh.ranks), run_ranks(sides.on_rank, mesh, carrier)))
    findings: dict[Key, Finding] = {}
    # Parameters whose gradient is rounding noise. Adam divides that by its own size.
    noisy = set()
    try:
        for key in expectation.values:
            magnified = key.role == "state" and key.name in noisy
            findings[key] = found = _compare(sides, expectation, key, results, magnified)
            if key.role == "gradient" and found.error and not found.shown:
                noisy.add(key.name)
    except Mismatch as error:
        if magnified and not float64:
            raise Inconclusive(
                f"{error} But its gradient is only rounding noise, which an optimizer such as Adam "
                'magnifies. Check with precision="float64".'
            ) from None
        if operands.randomized:
            names = ", ".join(operands.randomized)
            error.args = (f"{error} Constant values were replaced by random ones in: {names}.",)
        raise
    return _report(findings, sides, tuple(operands.randomized), tuple(carrier.trace), mesh)


def _mesh_of(layouts: Sequence[Any], mesh: Mesh | None) -> Mesh:
    """The given mesh, or else the largest of the layouts'. The others may cover a part of it."""
    layouts = [layout for layout in layouts if layout is not None]
    for layout in layouts:
        require_layout(layout, "Each of in_layouts, out_layouts and param_layouts")
    if mesh is None:
        meshes = [layout.mesh for layout in layouts if layout.mesh]
        if not meshes:
            raise ValueError("No layout comes from a Mesh, so mesh= must be given.")
        mesh = max(meshes, key=lambda mesh: mesh.size)
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, not {mesh!r}.")
    for layout in layouts:
        if strangers := sorted(set(layout.ranks) - set(mesh.ranks)):
            raise ValueError(
                f"The layout {layout} uses {show_ranks(strangers)}, which {mesh} lacks. Give the "
                "mesh of all ranks as mesh=."
            )
    return mesh


class _Operands:
    def __init__(self, mesh: Mesh, rng: np.random.Generator | None) -> None:
        self.mesh, self.rng = mesh, rng
        self.randomized: list[str] = []
        self._names: set[str] = set()

    def everywhere(self, ndim: int) -> Layout:
        return self.mesh.layout(*[None] * ndim)

    def argument(self, position: int, item: Any, layout: Layout | None) -> Any:
        if layout is None and not (isinstance(item, list) or hasattr(item, "shape")):
            return item
        own = isinstance(item, Parameter) and item.name != UNNAMED
        return self._operand(item.name if own else f"input {position}", item, layout)

    def parameters(self, reference: Any, layouts: dict[str, Layout]) -> list[Operand]:
        own = list(reference.get_parameters()) if isinstance(reference, Cell) else []
        for name in layouts.keys() - {parameter.name for parameter in own}:
            raise ValueError(
                f"param_layouts names {name!r}, but the reference's parameters are "
                f"{[parameter.name for parameter in own]}."
            )
        found = []
        for parameter in own:
            layout, leader = layouts.get(parameter.name), parameter.follows
            if layout is None and leader is not None and leader.shape == parameter.shape:
                layout = layouts.get(leader.name)
            found.append(self._operand(parameter.name, parameter, layout))
        return found

    def _operand(self, name: str, item: Any, layout: Layout | None) -> Operand:
        if name in self._names:
            raise ValueError(f"Two parameters are named {name!r}.")
        self._names.add(name)
        array = as_array(item, name[0].upper() + name[1:])
        layout = layout or self.everywhere(array.ndim)
        layout.require_fit(array.shape, name)
        fixed = isinstance(item, Parameter) and not (item.requires_grad and item.follows is None)
        if self.rng and is_float(array.dtype) and array.size and not fixed and is_constant(array):
            array = self._revealing(array, self.rng)
            self.randomized.append(name)
        return Operand(name, item, array, array.dtype, layout)

    @staticmethod
    def _revealing(array: Array, rng: np.random.Generator) -> Array:
        """Values of the constant's sign and size, which are likely in the function's domain."""
        drawn = (float(array.flat[0]) or 1.0) * rng.uniform(0.5, 1, array.shape)
        return np.asarray(drawn, array.dtype)


def _require_trainable(sides: Sides) -> None:
    sources = [x.source for x in sides.operands]
    if sides.optimizer and not any(isinstance(x, Parameter) and x.requires_grad for x in sources):
        raise ValueError("optimizer= needs Parameters, as inputs or in a Cell, and there are none.")
    if sides.traced and isinstance(sides.reference, np.ufunc):
        raise TypeError(
            f"The inputs are Tensors, so the reference must use their operators or sp.ops; NumPy's "
            f"{sides.reference.__name__} cannot be differentiated."
        )
    if not sides.traced and (sides.sync or sides.steps > 1):
        raise ValueError("sync= and steps= are for Tensors and Parameters, and there are none.")
    for x in sides.operands:
        summed_input = x.layout.reduction == "sum" and not isinstance(x.source, Parameter)
        if isinstance(x.source, Tensor) and x.layout.partial and not summed_input:
            raise Unsupported(f"Differentiating {x.name} in layout {x.layout} is not supported.")


def _name(sides: Sides, key: Key) -> str:
    return {
        "output": "The output" if list(sides.layouts) == [0] else f"Output {key.name!r}",
        "gradient": f"The gradient of {key.name}",
        "state": f"The new value of {key.name}",
    }[key.role]


def _compare(
    sides: Sides,
    expectation: Expectation,
    key: Key,
    results: Mapping[int, Mapping[Key, Any]],
    magnified: bool,
) -> Finding:
    __tracebackhide__ = True
    step, phase = key.step, _PHASES[key.role]
    what = _name(sides, key) + f" at step {step}" * (sides.steps > 1)
    layout = _layout(sides, key, expectation.values[key].shape, results)
    if absent := sorted(rank for rank in layout.ranks if key not in results[rank]):
        raise Mismatch(
            f"{what} is missing on {show_ranks(absent)}.", ranks=tuple(absent), step=step
        )
    held = as_shards({rank: results[rank][key] for rank in sorted(layout.ranks)}, what)
    given = coarsest([FLOAT64, expectation.values[key].dtype, *sides.dtypes])
    found = coarsest([FLOAT64, *[shard.dtype for shard in held.values()]])
    if given and found and limits(found)[0] > limits(given)[0]:
        raise Mismatch(
            f"{what} is {found}, but the reference and its inputs are at least {given}.",
            ranks=tuple(held),
            step=step,
            cause="dtype",
        )
    dtypes = [FLOAT32] * magnified if sides.float64 else list(sides.dtypes)
    return Judge(expectation, key, dtypes).require(held, layout, what, phase=phase, step=step)


def _layout(
    sides: Sides, key: Key, shape: tuple[int, ...], results: Mapping[int, Mapping[Key, Any]]
) -> Layout:
    if key.role == "output":
        return sides.layouts[key.name]
    for x in sides.operands:
        if x.name in (key.name, sides.follows.get(key.name)) and x.array.shape == shape:
            return settled(x.layout)
    # Such state as a step counter is whole, on the ranks that have an optimizer.
    holders = [rank for rank, found in results.items() if key in found] or list(results)
    return Layout(tuple(holders), ((),) * len(shape))


def _report(
    findings: Mapping[Key, Finding],
    sides: Sides,
    randomized: tuple[str, ...],
    trace: tuple[Any, ...],
    mesh: Mesh,
) -> Report:
    __tracebackhide__ = True
    shown = {"output": False}
    for key, finding in findings.items():
        if key.role != "state":
            shown[key.role] = shown.get(key.role, False) or finding.shown
    worst = max([finding.error for finding in findings.values()], default=0.0)
    names = [_name(sides, key) for key, finding in findings.items() if not finding.shown]
    report = Report(
        *("checked", "", worst, sides.steps, len(findings), randomized, trace),
        devices=mesh.size,
        unproven=tuple(dict.fromkeys(name[0].lower() + name[1:] for name in names)),
    )
    if silent := " and ".join(role for role, any_shown in shown.items() if not any_shown):
        reason = f"Every {silent} is zero, infinite, NaN or lost in rounding, so nothing was shown."
        report = dataclasses.replace(report, verdict="inconclusive", reason=reason)
        raise Inconclusive(reason, report=report)
    for key, finding in findings.items():
        if finding.coarse:
            reason = f"In 16 bits, rounding could hide one rank's share of {key.role} {key.name!r}."
            return dataclasses.replace(report, verdict="inconclusive", reason=reason)
    return report
