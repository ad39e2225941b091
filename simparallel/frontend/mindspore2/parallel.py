"""MindSpore 2's `parallel`: AutoParallel, and strategies for functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from simparallel.arguments import one_of
from simparallel.errors import Unsupported, missing_name
from simparallel.frontend import context, sharding
from simparallel.frontend.cell import Cell
from simparallel.frontend.mindspore2.transforms import jit
from simparallel.layout import Layout
from simparallel.planner import Settings
from simparallel.tracing import release
from simparallel.tracing.tensor import Tensor
from simparallel.tracing.tracer import active

__all__ = ["AutoParallel", "reshard", "shard", "sync_pipeline_shared_parameters"]

_SEARCHES = ("sharding_propagation", "recursive_programming")
_FILES_AND_DUMPS = """
    disable_strategy_file_only_for_trainable_params dump_local_norm enable_device_local_norm
    enable_fp32_communication load_operator_strategy_file load_param_strategy_file
    print_local_norm save_operator_strategy_file save_param_strategy_file set_group_ckpt_save_file
    transformer_opt
"""


class AutoParallel(Cell):
    """Compiles a cell or a function for all ranks. Its methods stand in for the context."""

    def __init__(self, network: Callable[..., Any], parallel_mode: str = "semi_auto") -> None:
        super().__init__(auto_prefix=False)
        one_of("parallel_mode", parallel_mode, ("semi_auto", *_SEARCHES))
        self.network, self._auto_parallel = network, True
        defaults = {key: getattr(Settings, key) for key in context._SETTINGS}
        self._own_options = defaults | {"enable_alltoall": True, "mode": "semi_auto_parallel"}
        self._set(gradient_accumulation_shard=False)
        if parallel_mode in _SEARCHES:
            self._set(mode="auto_parallel", search_mode=parallel_mode)

    def _set(self, **options: Any) -> None:
        merged = {**(self._own_options or {}), **options}
        Settings(**merged)
        self._own_options = merged

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with release.compiling():
            if active() or kwargs:
                return super().__call__(*args, **kwargs)
            return self._get_caller().call_cell(self, args, reuse=True)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        tracer = active()
        if tracer and not tracer.settings.partitions and context._settings().devices_asked > 1:
            raise Unsupported(
                "AutoParallel must wrap the whole step, and not a part of a function."
            )
        return self.network(*args, **kwargs)

    def get_inputs(self) -> tuple[Any, ...] | None:
        """Its own declared inputs, or else the network's."""
        inner = self.network.get_inputs() if isinstance(self.network, Cell) else None
        return self._declared_inputs or inner

    def dataset_strategy(self, config: Any) -> None:
        """How the inputs come: "data_parallel", "full_batch", or a tuple of counts for each."""
        self._set(dataset_strategy=config)

    def hsdp(
        self, shard_size: int = -1, threshold: int = 64, optimizer_level: str = "level1"
    ) -> None:
        """Shard the optimizer. From level 2, accumulated gradients are sharded too."""
        one_of("optimizer_level", optimizer_level, context.OPTIMIZER_LEVELS)
        self._set(
            enable_parallel_optimizer=True,
            optimizer_weight_shard_size=shard_size,
            parallel_optimizer_threshold=threshold,
            gradient_accumulation_shard=optimizer_level != "level1",
        )

    def pipeline(
        self,
        stages: int = 1,
        output_broadcast: bool = False,
        interleave: bool = False,
        scheduler: str = "1f1b",
    ) -> None:
        """Cut the ranks into stages. Every rank gets the output, whatever the schedule."""
        one_of("scheduler", scheduler, context.SCHEDULERS)
        self._set(pipeline_stages=stages, pipeline_interleave=interleave)

    def get_pipeline_stages(self) -> int:
        """The number of stages."""
        return int((self._own_options or {})["pipeline_stages"])

    def enable_gradients_mean(self) -> None:
        """As `gradients_mean=True`."""
        self._set(gradients_mean=True)

    def disable_gradient_fp32_sync(self) -> None:
        """As `gradient_fp32_sync=False`."""
        self._set(gradient_fp32_sync=False)

    def disable_loss_repeated_mean(self) -> None:
        """As `loss_repeated_mean=False`."""
        self._set(loss_repeated_mean=False)

    def comm_fusion(self, config: Any) -> None:
        """Accepted without effect: fusing collectives changes no result."""

    def no_init_parameters_in_compile(self) -> None:
        """Accepted without effect: an initializer gives the same values whenever it is drawn."""

    def __getattr__(self, name: str) -> Any:
        if name in _FILES_AND_DUMPS.split():
            raise missing_name("AutoParallel", name)
        return object.__getattribute__(self, name)  # to raise what the first lookup raised


class _Sharded(Cell):
    """Gives a callable a strategy, and leaves it as it is for its other callers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(auto_prefix=False)
        self.function = function

    def construct(self, *args: Any) -> Any:
        return self.function(*args)


def shard(
    fn: Callable[..., Any],
    in_strategy: tuple[Any, ...],
    out_strategy: Any = None,
    parameter_plan: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """A function that lays out its inputs, and calls `fn`, whose operators follow them."""
    if parameter_plan is not None and not isinstance(fn, Cell):
        raise TypeError("A parameter_plan needs a Cell.")
    sharded = _Sharded(fn).shard(in_strategy, out_strategy, parameter_plan)
    return jit(lambda *args: sharded(*args))


def reshard(tensor: Tensor, layout: Layout) -> Any:
    """A tensor in this layout."""
    if not (isinstance(tensor, Tensor) and isinstance(layout, Layout)):
        raise TypeError(f"reshard takes a Tensor and a Layout, not {tensor!r} and {layout!r}.")
    return sharding.pinned(tensor, layout, "Reshard")


def sync_pipeline_shared_parameters(net: Cell) -> None:
    """Accepted without effect: stages that share a parameter always have its one value."""
