"""Cell: the base of every network."""

from __future__ import annotations

import functools
import warnings
from contextlib import nullcontext
from typing import Any, TypeVar

from simparallel.arguments import at_least
from simparallel.dtypes import is_float
from simparallel.errors import Unsupported
from simparallel.frontend import inspection, launch, sharding
from simparallel.frontend.bprop import OwnGradient
from simparallel.frontend.calling import Caller
from simparallel.frontend.cell_modes import Modes
from simparallel.frontend.cell_tree import is_parameter_list
from simparallel.frontend.lacking import marked
from simparallel.frontend.primitive import Primitive, label_once, primitive_for
from simparallel.operators.shape import Cast
from simparallel.operators.state import Assign
from simparallel.planner import strategy
from simparallel.tracing import release
from simparallel.tracing.holding import contained, is_container
from simparallel.tracing.job import map_nested
from simparallel.tracing.parameter import UNNAMED, Parameter, plan_layout
from simparallel.tracing.tensor import Tensor, is_traced, lift, outlive_step, traced
from simparallel.tracing.tracer import TracedCall, Tracer, active

C = TypeVar("C", bound="Cell")
_PLAIN = frozenset([bool, int, float, str])


@marked
class Cell(Modes):
    """A network or a layer. Hold cells, primitives and parameters, and write `construct`.

    `construct` always sees global shapes. Calling a cell outside a trace runs it.
    """

    _plan: Any = None
    # With `pipeline_stages`, the stage that runs this cell. Without one it follows its inputs.
    pipeline_stage: int | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        marked(cls)

    def __init__(self, auto_prefix: bool = True, flags: dict[str, bool] | None = None) -> None:
        if not (isinstance(auto_prefix, bool) and isinstance(flags, dict | None)):
            raise TypeError(
                f"{type(self).__name__} got {auto_prefix!r} for auto_prefix, which is a bool, and "
                f"{flags!r} for flags, which are a dict. It takes no other arguments."
            )
        self._auto_prefix = auto_prefix
        if flags:
            self.add_flags(**flags)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """The computation."""
        raise TypeError(f"{type(self).__name__} must define construct.")

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) in _PLAIN and name != "pipeline_stage":
            if (tracer := active()) and id(self) in tracer.paths:
                before = vars(self).get(name, getattr(type(self), name, None))
                if type(before) in _PLAIN:
                    tracer.assigned.setdefault((id(self), name), (self, before))
            object.__setattr__(self, name, value)
            return
        held = vars(self).get(name)
        if isinstance(held, Parameter) and _is_data_for_parameter(value):
            # As in MindSpore, this writes to the parameter and does not replace it.
            if active():
                primitive_for(Assign)()(held, value)
            else:
                held.set_data(value)
            return
        if type(held) is Tensor and value is not held and _carried_over(held, value):
            raise Unsupported(
                f"{type(self).__name__}.{name} is read and then replaced while the network is "
                "traced, so the next step would not see its new value. Make it a Parameter."
            )
        if isinstance(value, Primitive):
            label_once(value, name)
        elif isinstance(value, Parameter):
            value.name = name if value.name == UNNAMED else value.name
        elif is_parameter_list(value):
            for index, parameter in enumerate(value):
                parameter.name = f"{name}.{index}" if parameter.name == UNNAMED else parameter.name
        elif isinstance(value, Cell) and self._auto_prefix:
            value.update_parameters_name(f"{name}.")
        elif name == "pipeline_stage" and value is not None:
            at_least("pipeline_stage", value, 0)
        elif type(value) is Tensor:
            outlive_step(value)
        object.__setattr__(self, name, value)
        searched = is_container(type(value)) and self._searches(name, value)
        if searched and any(contained(name, value, (Cell, Parameter))):
            self._name_apart()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not been compiled, so it has no plan."""
        return {name: item for name, item in vars(self).items() if name != "_plan"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer = active()
        if tracer is not None:
            return self._trace(tracer, args, kwargs)
        if kwargs:
            return _WithKeywords(self, kwargs)(*args)
        return self._get_caller().call_cell(self, args)

    def _get_caller(self) -> Caller:
        caller: Caller = vars(self).get("_caller") or vars(self).setdefault("_caller", Caller())
        return caller

    def _trace(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph = tracer.graph
        if id(self) not in tracer.paths:
            self._name_apart()
            for path, cell in self.cells_and_names():
                tracer.paths.setdefault(id(cell), f"{graph.scope}{path}." if path else graph.scope)
                tracer.cells.append(cell)
        outer, start = (graph.scope, tracer.precision, tracer.cell, tracer.made), len(graph.nodes)
        graph.scope, tracer.precision = tracer.paths[id(self)], self._precision
        tracer.cell, tracer.made = self, {}
        try:
            entered, named = args, kwargs
            if self._precision is not None:
                entered, named = map_nested(functools.partial(_cast, tracer), (args, kwargs))
            own = OwnGradient(self, entered) if hasattr(type(self), "bprop") else None
            entered = own.args if own else entered
            if self._strategies is None:
                output = self.construct(*entered, **named)
            else:
                output = self._construct_sharded(tracer, entered, named)
            output = own.returning(output) if own else output
        finally:
            graph.scope, tracer.precision, tracer.cell, tracer.made = outer
        if self._data_parallel and (settings := tracer.settings).mode == "auto_parallel":
            for node in graph.nodes[start:]:
                if node.strategy is None and node.inputs and not node.follows:
                    node.strategy = strategy.default(node, settings, settings.stage_devices)
        if self.pipeline_stage is not None:
            for node in graph.nodes[start:]:
                graph.stages.setdefault(node, self.pipeline_stage)
        if not kwargs:
            tracer.calls[id(self)] = (
                self,
                TracedCall(args, output, start, len(graph.nodes), graph.writes),
            )
        return output

    def _construct_sharded(
        self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        of_inputs, of_outputs = self._strategies
        args = sharding.laid_out(args, of_inputs, "cell's in_strategy")
        spreads = release.current.strategies_spread
        with sharding.following(tracer, unless_searched=True) if spreads else nullcontext():
            output = self.construct(*args, **kwargs)
        return sharding.outputs_laid_out(output, of_outputs)

    def shard(
        self: C,
        in_strategy: tuple[Any, ...],
        out_strategy: Any = None,
        parameter_plan: dict[str, Any] | None = None,
    ) -> C:
        """Lay out each input and output by a tuple of counts or a layout. None leaves one free.

        `parameter_plan` does the same for parameters, by name.
        """
        if not (isinstance(in_strategy, tuple) and isinstance(out_strategy, tuple | None)):
            raise TypeError("A cell's in_strategy and out_strategy are tuples, one entry a tensor.")
        self._plan_parameters(parameter_plan or {})
        self._strategies = in_strategy, out_strategy
        return self

    def _plan_parameters(self, plan: dict[str, Any]) -> None:
        if not isinstance(plan, dict) or not all(isinstance(name, str) for name in plan):
            raise TypeError(f"parameter_plan must be a dict by parameter name, not {plan!r}.")
        by_name = self.parameters_dict() if plan else {}
        for name, entry in plan.items():
            if (parameter := by_name.get(name.removeprefix("self."))) is None:
                warnings.warn(f"As in MindSpore, {name!r} is skipped: it is no name.", stacklevel=3)
            else:
                plan_layout(parameter, entry)

    @property
    def cls_name(self) -> str:
        """The name of this cell's class."""
        return type(self).__name__

    def compile(self, *inputs: Any) -> None:
        """Trace and plan this cell on global tensors, or in data_parallel on one rank's."""
        launch.compile_cell(self, inputs)

    def compile_and_run(self, *inputs: Any) -> Any:
        """The same as calling this cell."""
        return self(*inputs)

    @property
    def parameter_layout_dict(self) -> dict[str, tuple[Any, ...]]:
        """How each parameter and input lay when this cell was last compiled or run sharded.

        An entry is (device matrix, tensor map, slice shape, 0, True, optimizer group), as in
        MindSpore.
        """
        return inspection.parameter_layouts(self._plan, self.construct)


class _WithKeywords(Cell):
    def __init__(self, cell: Cell, keywords: dict[str, Any]) -> None:
        super().__init__(auto_prefix=False)
        if cell._auto_parallel and any(isinstance(x, Tensor) for x in keywords.values()):
            raise Unsupported("A sharded cell takes its tensors by position, not by keyword.")
        self.cell, self.keywords, self._auto_parallel = cell, keywords, cell._auto_parallel

    def construct(self, *args: Any) -> Any:
        return self.cell(*args, **self.keywords)


def _is_data_for_parameter(value: Any) -> bool:
    return isinstance(value, Tensor) and (active() is not None or not isinstance(value, Parameter))


def _carried_over(held: Tensor, value: Any) -> bool:
    """Whether a tensor that this trace has read as a constant gives way to one that it computed."""
    tracer = active()
    return is_traced(value) and tracer is not None and tracer.has_constant(held)


def _cast(tracer: Tracer, item: Any) -> Any:
    if not isinstance(item, Tensor) or isinstance(item, Parameter) or not is_float(item.dtype):
        return item
    return traced(Cast(tracer.precision)(lift(item, tracer)), tracer)
