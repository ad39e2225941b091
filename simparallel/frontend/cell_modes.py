"""How a cell is to run: in training or not, in which precision, and whether it is sharded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from simparallel.dtypes import FLOAT16, FLOAT32, checked
from simparallel.errors import Unsupported
from simparallel.frontend import context
from simparallel.frontend.cell_tree import Holder
from simparallel.frontend.options import require_known
from simparallel.tracing.tracer import active

C = TypeVar("C", bound="Modes")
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


class Modes(Holder):
    """The part of Cell that holds its flags."""

    _auto_parallel = False
    _data_parallel = False
    _training = False
    _precision: Any = None
    _strategies: Any = None
    _declared_inputs: tuple[Any, ...] | None = None
    # The Settings that it brings for any job that it is part of, in place of the context's.
    _own_options: Mapping[str, Any] | None = None

    def set_inputs(self, *inputs: Any) -> None:
        """Declare the inputs. One with dynamic dimensions is also checked at several sizes."""
        self._declared_inputs = inputs

    def get_inputs(self) -> tuple[Any, ...] | None:
        """What `set_inputs` was given."""
        return self._declared_inputs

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


def is_marked(cell: Modes) -> bool:
    """Whether `set_auto_parallel` was called."""
    return cell._auto_parallel


def has_strategy(cell: Modes) -> bool:
    return cell._strategies is not None


def own_options(cell: Modes) -> Mapping[str, Any] | None:
    """The Settings that a cell brings in place of the context's."""
    return cell._own_options


def _require_flags(flags: dict[str, bool], cells: list[Modes]) -> None:
    if flags.get("bf16"):
        raise Unsupported("The flag bf16 is not supported.")
    foreign = [name for name in flags if not any(hasattr(cell, name) for cell in cells)]
    hint = "For a flag of your own, first give the cell that attribute."
    require_known("add_flags", foreign, _FLAGS.split(), hint)
