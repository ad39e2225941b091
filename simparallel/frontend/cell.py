"""Cell: the base of every network."""

from __future__ import annotations

import functools
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, TypeVar

from simparallel.arguments import at_least
from simparallel.dtypes import FLOAT16, FLOAT32, checked, is_float
from simparallel.errors import Unsupported
from simparallel.frontend import context, inspection, launch, sharding
from simparallel.frontend.bprop import OwnGradient
from simparallel.frontend.calling import Caller
from simparallel.frontend.lacking import marked
from simparallel.frontend.options import require_known
from simparallel.frontend.primitive import Primitive, primitive_for
from simparallel.operators.shape import Cast
from simparallel.operators.state import Assign
from simparallel.planner import strategy
from simparallel.tracing import release
from simparallel.tracing.holding import contained, is_contained, is_container
from simparallel.tracing.job import map_nested
from simparallel.tracing.parameter import UNNAMED, Parameter, ParameterTuple, plan_layout
from simparallel.tracing.tensor import Tensor, is_traced, outlive_step
from simparallel.tracing.tracer import TracedCall, Tracer, active

C = TypeVar("C", bound="Cell")
_PLAIN = frozenset([bool, int, float, str])
# The flags that MindSpore 1.7 and 2 set on cells.
_FLAGS = """
    auto_parallel bf16 broadcast_flag core custom_vjp defer_inline dump enable_tuple_grad
    enable_tuple_grad_first fp16 fp32 ge_sync_data has_effect is_first_iteration no_inline
    no_recursive output_no_recompute predit sink_mode skip_auto_parallel_compile thor training
"""
_RECOMPUTE = (
    "mp_comm_recompute",
    "parallel_optimizer_comm_recompute",
    "recompute_slice_activation",
    "output_recompute",
    "use_reentrant",
)


@marked
class Cell:
    """A network or a layer. Hold cells, primitives and parameters, and write `construct`.

    `construct` always sees global shapes. Calling a cell outside a trace runs it.
    """

    # The attributes that are not searched for cells and parameters.
    _unlisted: ClassVar[frozenset[str]] = frozenset(["_flags", "_made_draws", "_strategies"])
    _auto_prefix = True
    _auto_parallel = False
    _data_parallel = False
    _training = False
    _precision: Any = None
    _plan: Any = None
    _strategies: Any = None
    _declared_inputs: tuple[Any, ...] | None = None
    # The Settings that it brings for any job that it is part of, in place of the context's.
    _own_options: Mapping[str, Any] | None = None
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
            value._label = value._label or name
        elif isinstance(value, Parameter):
            value.name = name if value.name == UNNAMED else value.name
        elif _is_parameter_list(value):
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

    def set_inputs(self, *inputs: Any) -> None:
        """Declare the inputs. One with dynamic dimensions is also checked at several sizes."""
        self._declared_inputs = inputs

    def get_inputs(self) -> tuple[Any, ...] | None:
        """What `set_inputs` was given."""
        return self._declared_inputs

    def _searches(self, name: str, item: Any) -> bool:
        """Whether a container is searched: it is not if it is a flat one of parameters."""
        return not (
            name in self._unlisted or isinstance(item, ParameterTuple) or _is_parameter_list(item)
        )

    def _held(self, kind: Any) -> list[tuple[str, Any]]:
        """This cell's own instances of a class with their paths, from containers too."""
        found = []
        for name, item in vars(self).items():
            if isinstance(item, kind):
                found.append((name, item))
            elif is_container(type(item)) and self._searches(name, item):
                found += contained(name, item, kind)
        return found

    def name_cells(self) -> dict[str, Cell]:
        """The cells directly inside this one, by attribute, or as in `blocks[0]`."""
        return dict(self._held(Cell))

    def cells(self) -> list[Cell]:
        """The cells directly inside this one."""
        return list(self.name_cells().values())

    def cells_and_names(self) -> Iterator[tuple[str, Cell]]:
        """This cell and all inside it, each once, with their paths. Containers come last."""
        pending: deque[tuple[str, Cell]] = deque([("", self)])
        seen = set()
        while pending:
            path, cell = pending.popleft()
            if id(cell) not in seen:
                seen.add(id(cell))
                yield path, cell
                direct: list[tuple[str, Cell]] = []
                for name, child in cell.name_cells().items():
                    entry = f"{path}.{name}" if path else name, child
                    (pending if is_contained(name) else direct).append(entry)
                pending.extendleft(reversed(direct))

    def _parameters(self, expand: bool) -> list[tuple[str, Parameter]]:
        """Each parameter once, by a path through no container if it has one."""
        found: list[tuple[str, Parameter]] = []
        last: list[tuple[str, Parameter]] = []
        for path, cell in self.cells_and_names() if expand else [("", self)]:
            prefix = path and f"{path}."
            for name, item in vars(cell).items():
                if isinstance(item, Parameter):
                    found.append((prefix + name, item))
                elif not is_container(type(item)) or name in cell._unlisted:
                    continue
                elif isinstance(item, ParameterTuple):
                    found += [(prefix + parameter.name, parameter) for parameter in item]
                elif _is_parameter_list(item):
                    found += [(f"{prefix}{name}.{i}", x) for i, x in enumerate(item)]
                else:
                    last += contained(prefix + name, item, Parameter)
        once: dict[int, tuple[str, Parameter]] = {}
        for entry in found + last:
            once.setdefault(id(entry[1]), entry)
        return list(once.values())

    def _name_apart(self) -> None:
        tracer = active()
        if tracer is None or not tracer.graph.state:  # a trace knows its state by name
            _name_clashes_by_path(self._parameters(expand=True))

    def parameters_and_names(
        self, name_prefix: str = "", expand: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, with its path. One in a container takes that name if it must."""
        found = self._parameters(expand)
        if active() is None:
            _name_clashes_by_path(found)
        prefix = name_prefix and f"{name_prefix}."
        return ((prefix + path, parameter) for path, parameter in found)

    def get_parameters(self, expand: bool = True) -> Iterator[Parameter]:
        """Every parameter."""
        return (parameter for _, parameter in self.parameters_and_names(expand=expand))

    def trainable_params(self, recurse: bool = True) -> list[Parameter]:
        """The parameters that require a gradient."""
        return [p for p in self.get_parameters(recurse) if p.requires_grad]

    def infer_param_pipeline_stage(self) -> list[Parameter]:
        """The trainable parameters of the stages that this process runs, which is all of them."""
        return self.trainable_params()

    def untrainable_params(self, recurse: bool = True) -> list[Parameter]:
        """The parameters that require no gradient."""
        return [p for p in self.get_parameters(recurse) if not p.requires_grad]

    def parameters_dict(self, recurse: bool = True) -> dict[str, Parameter]:
        """The parameters by name."""
        found: dict[str, Parameter] = {}
        for parameter in self.get_parameters(recurse):
            if found.setdefault(parameter.name, parameter) is not parameter:
                raise ValueError(f"Two parameters are named {parameter.name!r}. Name them apart.")
        return found

    def update_parameters_name(self, prefix: str = "", recurse: bool = True) -> None:
        """Name each parameter by `prefix` and its path. Those in containers keep their names."""
        for path, parameter in self._parameters(recurse):
            if not is_contained(path):
                parameter.name = prefix + path

    @property
    def training(self) -> bool:
        """Whether this cell is in training mode."""
        tracer = active()
        return self._training if tracer is None or tracer.training is None else tracer.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = mode

    def set_train(self: C, mode: bool = True) -> C:
        """Put this cell and all inside it in training mode, or take them out of it."""
        for _, cell in self.cells_and_names():
            cell._training = mode
        return self

    def set_grad(self: C, requires_grad: bool = True) -> C:
        """Accepted as in MindSpore's graph mode, where any cell can be differentiated."""
        return self

    def set_auto_parallel(self: C) -> C:
        """Shard this cell, when it is compiled or called, as the context says."""
        self._auto_parallel = True
        return self

    def set_data_parallel(self: C) -> C:
        """In auto_parallel, give the batch strategy to every primitive inside that has none."""
        if (mode := context.get_auto_parallel_context("parallel_mode")) != "auto_parallel":
            raise ValueError(f"set_data_parallel needs the mode auto_parallel, not {mode}.")
        self._data_parallel = True
        return self

    def set_comm_fusion(self: C, fusion_type: int, recurse: bool = True) -> C:
        """Accepted without effect: fusing collectives changes no result."""
        for parameter in self.trainable_params(recurse):
            parameter.comm_fusion = fusion_type
        return self

    def set_broadcast_flag(self: C, mode: bool = True) -> C:
        """Accepted without effect: the context's `parameter_broadcast` decides."""
        return self

    def recompute(self, **options: Any) -> None:
        """Accepted without effect: recomputing activations gives the same values."""
        require_known("recompute", options, _RECOMPUTE)

    def init_parameters_data(self, auto_parallel_mode: bool = False) -> None:
        """Accepted without effect: an initializer gives the same values whenever it is drawn."""

    def insert_child_to_cell(self, child_name: str, child_cell: Cell) -> None:
        """Hold a cell under a name."""
        setattr(self, child_name, child_cell)

    def insert_param_to_cell(self, param_name: str, param: Parameter) -> None:
        """Hold a parameter under a name."""
        setattr(self, param_name, param)

    @property
    def cls_name(self) -> str:
        """The name of this cell's class."""
        return type(self).__name__

    def get_flags(self) -> dict[str, bool]:
        """The flags that are set on this cell."""
        return vars(self).get("_flags", {}) | (
            {"auto_parallel": True} if self._auto_parallel else {}
        )

    def add_flags(self: C, **flags: bool) -> C:
        """`fp16` and `fp32` cast this cell's float inputs and parameters; fp32 wins.

        A flag also sets the attribute of its name, if the cell has one. MindSpore's other flags
        steer its compiler, and change no result.
        """
        _require_flags(flags, [self])
        self._set_flags(flags)
        return self

    def _set_flags(self, flags: dict[str, bool]) -> None:
        merged = vars(self).setdefault("_flags", {})
        merged.update(flags)
        if merged.get("fp32"):
            self._precision = FLOAT32
        else:
            self._precision = FLOAT16 if merged.get("fp16") else None
        for name, value in flags.items():
            if hasattr(self, name):
                setattr(self, name, value)

    def add_flags_recursive(self: C, **flags: bool) -> C:
        """`add_flags`, on this cell and all inside it."""
        cells = [cell for _, cell in self.cells_and_names()]
        _require_flags(flags, cells)
        for cell in cells:
            cell._set_flags(flags)
        return self

    def to_float(self: C, dst_type: Any) -> C:
        """Compute in float16 or float32. Stored parameters keep their dtype."""
        dtype = checked(dst_type)
        if dtype not in (FLOAT16, FLOAT32):
            raise ValueError(f"to_float takes float16 or float32, not {dtype}.")
        return self.add_flags_recursive(fp16=dtype == FLOAT16, fp32=dtype == FLOAT32)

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


def _require_flags(flags: dict[str, bool], cells: list[Cell]) -> None:
    if flags.get("bf16"):
        raise Unsupported("The flag bf16 is not supported.")
    foreign = [name for name in flags if not any(hasattr(cell, name) for cell in cells)]
    hint = "For a flag of your own, first give the cell that attribute."
    require_known("add_flags", foreign, _FLAGS.split(), hint)


def _name_clashes_by_path(parameters: list[tuple[str, Parameter]]) -> None:
    """Placing a container in a cell names nothing, because it may be filled afterwards."""
    if len({parameter.name for _, parameter in parameters}) == len(parameters):
        return
    uses = Counter(parameter.name for _, parameter in parameters)
    for path, parameter in parameters:
        if uses[parameter.name] > 1 and (is_contained(path) or parameter.name == UNNAMED):
            parameter.name = path


def _is_data_for_parameter(value: Any) -> bool:
    return isinstance(value, Tensor) and (active() is not None or not isinstance(value, Parameter))


def _carried_over(held: Tensor, value: Any) -> bool:
    """Whether a tensor that this trace has read as a constant gives way to one that it computed."""
    tracer = active()
    return is_traced(value) and tracer is not None and tracer.has_constant(held)


def _is_parameter_list(value: Any) -> bool:
    listed = type(value) in (list, tuple) and bool(value) and isinstance(value[0], Parameter)
    return listed and all(isinstance(x, Parameter) for x in value)


def _cast(tracer: Tracer, item: Any) -> Any:
    if not isinstance(item, Tensor) or isinstance(item, Parameter) or not is_float(item.dtype):
        return item
    return Tensor._traced(Cast(tracer.precision)(item._lift(tracer)), tracer)
