"""What a cell holds: other cells and parameters, and the paths that name them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, ClassVar

from simparallel.tracing.holding import contained, is_contained, is_container
from simparallel.tracing.parameter import UNNAMED, Parameter, ParameterTuple
from simparallel.tracing.tracer import active


class Holder:
    """The part of Cell that finds and names what it holds."""

    # The attributes that are not searched for cells and parameters.
    _unlisted: ClassVar[frozenset[str]] = frozenset(["_flags", "_made_draws", "_strategies"])
    _auto_prefix = True

    def _searches(self, name: str, item: Any) -> bool:
        """Whether a container is searched: it is not if it is a flat one of parameters."""
        return not (
            name in self._unlisted or isinstance(item, ParameterTuple) or is_parameter_list(item)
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

    def name_cells(self) -> dict[str, Any]:
        """The cells directly inside this one, by attribute, or as in `blocks[0]`."""
        return dict(self._held(Holder))

    def cells(self) -> list[Any]:
        """The cells directly inside this one."""
        return list(self.name_cells().values())

    def cells_and_names(self) -> Iterator[tuple[str, Any]]:
        """This cell and all inside it, each once, with their paths. Containers come last."""
        pending: deque[tuple[str, Any]] = deque([("", self)])
        seen = set()
        while pending:
            path, cell = pending.popleft()
            if id(cell) not in seen:
                seen.add(id(cell))
                yield path, cell
                direct: list[tuple[str, Any]] = []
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
                elif is_parameter_list(item):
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

    def insert_child_to_cell(self, child_name: str, child_cell: Holder) -> None:
        """Hold a cell under a name."""
        setattr(self, child_name, child_cell)

    def insert_param_to_cell(self, param_name: str, param: Parameter) -> None:
        """Hold a parameter under a name."""
        setattr(self, param_name, param)


def held(cell: Holder, kind: Any) -> list[tuple[str, Any]]:
    """A cell's own instances of a class with their paths, from containers too."""
    return cell._held(kind)


def prefixes_names(cell: Holder) -> bool:
    """Whether a cell renames the parameters of the cells that it is given."""
    return cell._auto_prefix


def _name_clashes_by_path(parameters: list[tuple[str, Parameter]]) -> None:
    """Placing a container in a cell names nothing, because it may be filled afterwards."""
    if len({parameter.name for _, parameter in parameters}) == len(parameters):
        return
    uses = Counter(parameter.name for _, parameter in parameters)
    for path, parameter in parameters:
        if uses[parameter.name] > 1 and (is_contained(path) or parameter.name == UNNAMED):
            parameter.name = path


def is_parameter_list(value: Any) -> bool:
    listed = type(value) in (list, tuple) and bool(value) and isinstance(value[0], Parameter)
    return listed and all(isinstance(x, Parameter) for x in value)
