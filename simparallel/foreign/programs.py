"""check_spmd: a hand-written per-rank program against the function that it should compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from simparallel.arguments import one_of, require_positive
from simparallel.checking import Report
from simparallel.checking.data import is_constant
from simparallel.dtypes import FLOAT64, is_float
from simparallel.errors import Mismatch, Unsupported
from simparallel.foreign.comparison import Comparison
from simparallel.foreign.gradients import (
    refuse_nested_tensors,
    refuse_torch_gradients,
    refuse_torch_modules,
)
from simparallel.foreign.problem import Operand, Problem, outputs_of
from simparallel.frontend.cell import Cell
from simparallel.host.types import Array
from simparallel.layout import Layout
from simparallel.layout.mesh import Mesh
from simparallel.layout.names import show_ranks
from simparallel.sharded.array import require_layout
from simparallel.sharded.conversion import as_array
from simparallel.tracing.comm import bus_for
from simparallel.tracing.parameter import UNNAMED, Parameter
from simparallel.tracing.tensor import Tensor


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
    precision: str = "both",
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

    The ranks run in "float64", in the "native" dtypes of the inputs, or by default in "both".
    Constant floats, which hide faults, are replaced unless `randomize=False`. It returns only if
    the program was checked, and else raises Mismatch, CollectiveError or Inconclusive.
    """
    __tracebackhide__ = True
    require_positive(steps=steps)
    one_of("precision", precision, ("both", "float64", "native"))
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
    refuse_torch_modules(reference, "The reference")
    refuse_torch_modules(function, "The per-rank function")
    for position, item in enumerate(inputs):
        refuse_torch_gradients(item, f"Input {position}")
        refuse_nested_tensors(item, f"Input {position}")
    ins, outs = list(outputs_of(in_layouts).values()), outputs_of(out_layouts)
    if len(ins) != len(inputs):
        raise ValueError(f"There are {len(inputs)} inputs, but in_layouts has {len(ins)} layouts.")
    named = dict(param_layouts or {})
    mesh = _mesh_of([*ins, *outs.values(), *named.values()], mesh)
    carrier = bus_for(mesh, bus)
    operands = _Operands(mesh, np.random.default_rng(seed) if randomize else None)
    arguments = [operands.argument(i, item, ins[i]) for i, item in enumerate(inputs)]
    parameters = operands.parameters(reference, named)

    def out_layout(name: Any, count: int, ndim: int) -> Layout:
        if count != len(outs):
            raise ValueError(f"The reference has {count} outputs, but out_layouts has {len(outs)}.")
        if name not in outs:
            raise ValueError(f"The reference has an output {name!r}; out_layouts has {list(outs)}.")
        return outs[name] or operands.everywhere(ndim)

    problem = Problem(
        reference, function, arguments, parameters, out_layout, seed, steps, optimizer, sync
    )
    _require_trainable(problem)
    for operand in problem.operands:
        carrier.require_same(operand.name, operand.array)
    comparison = Comparison(problem, mesh, tuple(operands.randomized))
    try:
        report = comparison.check(carrier, float64=precision != "native")
        if precision == "both" and comparison.narrowest != FLOAT64:
            comparison.check_as_given(bus_for(mesh, bus), report)
    except Mismatch as error:
        if operands.randomized:
            names = ", ".join(operands.randomized)
            error.args = (f"{error} Constant values were replaced by random ones in: {names}.",)
        raise
    return report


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
        shares = rng.uniform(0.5, 1, array.shape)
        if constant := float(array.flat[0]):
            shares /= shares.max()  # the constant itself stays among them, in case it overflows
        return np.asarray((constant or 1.0) * shares, array.dtype)


def _require_trainable(problem: Problem) -> None:
    sources = [x.source for x in problem.operands]
    if problem.optimizer and not any(isinstance(x, Parameter) and x.requires_grad for x in sources):
        raise ValueError("optimizer= needs Parameters, as inputs or in a Cell, and there are none.")
    if problem.traced and isinstance(problem.reference, np.ufunc):
        raise TypeError(
            f"The inputs are Tensors, so the reference must use their operators or sp.ops; NumPy's "
            f"{problem.reference.__name__} cannot be differentiated."
        )
    if not problem.traced and (problem.sync or problem.steps > 1):
        raise ValueError("sync= and steps= are for Tensors and Parameters, and there are none.")
    for x in problem.operands:
        summed_input = x.layout.reduction == "sum" and not isinstance(x.source, Parameter)
        if isinstance(x.source, Tensor) and x.layout.partial and not summed_input:
            raise Unsupported(f"Differentiating {x.name} in layout {x.layout} is not supported.")
