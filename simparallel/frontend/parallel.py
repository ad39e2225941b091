"""MindSpore's process-wide parameters of the search and of its cost model."""

from __future__ import annotations

from typing import Any

from simparallel.errors import Unsupported, missing_name
from simparallel.frontend.context import _algorithm
from simparallel.frontend.layouts import Layout
from simparallel.planner import Settings
from simparallel.tracing import release

__all__ = [
    "Layout",
    "get_algo_parameters",
    "get_cost_model_context",
    "reset_algo_parameters",
    "reset_cost_model_context",
    "set_algo_parameters",
    "set_cost_model_context",
]


class _Options:
    """Options with MindSpore's defaults, of which one is also a field of Settings."""

    def __init__(self, what: str, option: str, field: str, defaults: dict[str, Any]) -> None:
        self.what, self.option, self.field, self.defaults = what, option, field, defaults
        self.values: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        if key not in self.defaults:
            raise ValueError(f"There is no {self.what} {key!r}. There are: {[*self.defaults]}.")
        return self.values.get(key, release.current.defaults.get(key, self.defaults[key]))

    def set(self, options: dict[str, Any]) -> None:
        for key, value in options.items():
            self.get(key)
            kind = type(self.defaults[key])
            if type(value) is not kind and (kind, type(value)) != (float, int):
                raise TypeError(f"{key} must be of type {kind.__name__}, not {value!r}.")
        if self.option in options:
            setting = {self.field: options[self.option]}
            Settings(**setting)
            _algorithm.update(setting)
        self.values.update(options)

    def reset(self) -> None:
        if self.option in self.values:
            _algorithm.pop(self.field, None)
        self.values.clear()


# Apart from fully_use_devices, these shorten MindSpore's own search, and the exact one needs none.
_SEARCH = _Options(
    "algorithm parameter",
    "fully_use_devices",
    "fully_use_devices",
    {
        "fully_use_devices": True,
        "elementwise_op_strategy_follow": False,
        "enable_algo_approxi": False,
        "algo_approxi_epsilon": 0.1,
        "tensor_slice_align_enable": False,
        "tensor_slice_align_size": 16,
    },
)
# Apart from device_memory_capacity, these are terms of a cost model that is not the one used here.
_COSTS = _Options(
    "cost model option",
    "device_memory_capacity",
    "memory_limit",
    {
        "device_memory_capacity": 16.0 * 2**30,
        "costmodel_alpha": 1.0,
        "costmodel_beta": 400.0,
        "costmodel_gamma": 0.001,
        "costmodel_communi_threshold": 2048.0,
        "costmodel_communi_const": 3072.0,
        "costmodel_communi_bias": 1024.0,
        "rp_matmul_mem_coef": 0.1,
        "run_phase": 0,
        "multi_subgraphs": False,
        "algo_single_loop": False,
        "costmodel_allreduce_fusion_algorithm": 0,
        "costmodel_allreduce_fusion_times": 0,
        "costmodel_allreduce_fusion_tail_percent": 0.1,
        "costmodel_allreduce_fusion_tail_time": 0.1,
        "costmodel_allreduce_fusion_allreduce_inherent_time": 0.1,
        "costmodel_allreduce_fusion_allreduce_bandwidth": 0.1,
        "costmodel_allreduce_fusion_computation_time_parameter": 0.1,
    },
)


def set_algo_parameters(**options: Any) -> None:
    """With `fully_use_devices=False`, auto_parallel accepts strategies that repeat calculation.

    MindSpore's shortcuts, such as `enable_algo_approxi`, are recorded, and the search stays exact.
    """
    if options.get("tensor_slice_align_enable") is True:
        raise Unsupported("tensor_slice_align_enable=True is not supported.")
    if type(size := options.get("tensor_slice_align_size")) is int and not 1 <= size <= 1024:
        raise ValueError(f"tensor_slice_align_size must be from 1 to 1024, not {size}.")
    _SEARCH.set(options)


def get_algo_parameters(attr_key: str) -> Any:
    """One algorithm parameter."""
    return _SEARCH.get(attr_key)


def reset_algo_parameters() -> None:
    """Restore the algorithm parameters."""
    _SEARCH.reset()


def set_cost_model_context(**options: Any) -> None:
    """`device_memory_capacity` becomes the memory limit. The other options are only recorded."""
    _COSTS.set(options)


def get_cost_model_context(attr_key: str) -> Any:
    """One option of the cost model."""
    return _COSTS.get(attr_key)


def reset_cost_model_context() -> None:
    """Restore the cost model's options, which lifts the memory limit."""
    _COSTS.reset()


def _set_rp_matmul_mem_coef(coef: float) -> None:
    _COSTS.set({"rp_matmul_mem_coef": coef})


def _set_multi_subgraphs(multi_subgraph: bool = True) -> None:
    _COSTS.set({"multi_subgraphs": multi_subgraph})


def _get_multi_subgraphs() -> Any:
    return _COSTS.get("multi_subgraphs")


def _set_algo_single_loop(single_loop: bool = True) -> None:
    _COSTS.set({"algo_single_loop": single_loop})


def _get_algo_single_loop() -> Any:
    return _COSTS.get("algo_single_loop")


def __getattr__(name: str) -> Any:
    raise missing_name("parallel", name)
