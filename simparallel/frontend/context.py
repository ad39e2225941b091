"""MindSpore's process-wide context."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from simparallel.arguments import at_least, one_of
from simparallel.errors import Unsupported, missing_name
from simparallel.frontend.options import require_known
from simparallel.planner import Settings
from simparallel.planner.settings import MODES
from simparallel.tracing import release

__all__ = [
    "GRAPH_MODE",
    "PYNATIVE_MODE",
    "ParallelMode",
    "get_auto_parallel_context",
    "get_context",
    "reset_auto_parallel_context",
    "set_auto_parallel_context",
    "set_context",
]

GRAPH_MODE, PYNATIVE_MODE = 0, 1


class ParallelMode:
    """The names of the parallel modes."""

    STAND_ALONE = "stand_alone"
    DATA_PARALLEL = "data_parallel"
    HYBRID_PARALLEL = "hybrid_parallel"
    SEMI_AUTO_PARALLEL = "semi_auto_parallel"
    AUTO_PARALLEL = "auto_parallel"


# Options that become the Settings field of the same name.
_SETTINGS: dict[str, Any] = {
    "gradients_mean": False,
    "loss_repeated_mean": True,
    "enable_alltoall": False,
    "dataset_strategy": "data_parallel",
    "pipeline_stages": 1,
    "enable_parallel_optimizer": False,
    "optimizer_weight_shard_size": -1,
    "parallel_optimizer_threshold": 64,
    "gradient_accumulation_shard": True,
    "gradient_fp32_sync": True,
    "search_mode": "dynamic_programming",
    "pipeline_interleave": False,
}
# The options that MindSpore takes inside `parallel_optimizer_config`.
_OPTIMIZER_CONFIG = ("gradient_accumulation_shard", "parallel_optimizer_threshold")
# The options that are dicts of other options.
_NESTED = {
    "parallel_optimizer_config": (
        *_OPTIMIZER_CONFIG,
        "optimizer_weight_shard_size",
        "optimizer_level",
    ),
    "pipeline_config": ("pipeline_interleave", "pipeline_scheduler"),
}
SCHEDULERS = ("1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", "zero_bubble_v")
OPTIMIZER_LEVELS = ("level1", "level2", "level3")
# Options that decide how a cluster schedules work, but not what it computes.
_WITHOUT_EFFECT: dict[str, Any] = {
    "global_rank": 0,
    "optimizer_weight_shard_aggregated_save": False,
    "all_reduce_fusion_config": [],
    "comm_fusion": {},
    "communi_parallel_mode": "all_group_parallel",
    "optimizer_level": "level1",
    "pipeline_scheduler": "1f1b",
    "pipeline_result_broadcast": False,
}
_GROUP_MODES = ("all_group_parallel", "same_server_group_parallel", "no_group_parallel")
# Options that are supported only at their defaults.
_FIXED: dict[str, Any] = {
    "grad_accumulation_step": 1,
    "strategy_ckpt_load_file": "",
    "strategy_ckpt_save_file": "",
    "group_ckpt_save_file": "",
    "strategy_ckpt_config": {},
    "auto_pipeline": False,
    "force_fp32_communication": False,
    "dump_local_norm": False,
    "dump_local_norm_path": "",
    "dump_device_local_norm": False,
}
_DEFAULTS = {
    "device_num": 1,
    "parallel_mode": "stand_alone",
    "parameter_broadcast": False,
    "pipeline_segments": 1,
    **_SETTINGS,
    **_WITHOUT_EFFECT,
    **_FIXED,
}

# The options of `set_context` in MindSpore 1.7 and 2.
_GENERAL = """
    aoe_config aoe_job_type aoe_tune_mode ascend_config atomic_clean_policy auto_tune_mode
    check_bprop compile_cache_path conv_dgrad_algo conv_fprop_algo conv_wgrad_algo debug_level
    deterministic device_id device_target disable_format_transform enable_auto_mixed_precision
    enable_compile_cache enable_dump enable_graph_kernel enable_parallel_split enable_profiling
    enable_reduce_precision enable_sparse env_config_path exec_order ge_options gpu_config
    grad_for_scalar graph_kernel_flags hccl_watchdog infer_boost inter_op_parallel_num jit_compile
    jit_config jit_enable_inplace_ops jit_level jit_syntax_level load_compile_cache max_call_depth
    max_device_memory memory_offload memory_optimize_level mempool_block_size mode op_debug_option
    op_precision_mode op_timeout precision_mode precompile_only print_file_path profiling_options
    pynative_synchronize reserve_class_name_in_scope runtime_num_threads save_compile_cache
    save_dump_path save_graphs save_graphs_path support_binary topo_order tune_mode
    variable_memory_max_size
"""
_CONFIGS = {
    "ascend_config": """
        atomic_clean_policy conv_allow_hf32 cur_step_num exception_dump ge_options hccl_watchdog
        host_scheduling_max_threshold jit_compile last_triggered_step matmul_allow_hf32 need_ckpt
        op_debug_option op_precision_mode parallel_speed_up_json_path precision_mode
        save_checkpoint_steps topo_order
    """,
    "jit_config": "jit_level infer_boost",
}
_TARGETS = ("Ascend", "GPU", "CPU", "Davinci")
_FUSED = ("allreduce", "allgather", "reducescatter", "openstate")

_general: dict[str, Any] = {"device_target": "Ascend", "device_id": 0}
_parallel = dict(_DEFAULTS)
# The options that have been set since the last reset.
_given: set[str] = set()
# Set through `parallel.set_algo_parameters`, and kept when the parallel context is reset.
_algorithm: dict[str, Any] = {}
# Set from the command line, for a script that knows nothing of them.
_imposed: dict[str, Any] = {}
# The defaults that a launcher gives: `device_num` and `global_rank`.
_launch: dict[str, Any] = {}
# Settings that name no file, and hold only these, are validated once.
_IMMUTABLE = frozenset([bool, int, float, str, type(None)])
_known_settings = lru_cache(maxsize=256, typed=True)(Settings)


def set_context(**options: Any) -> None:
    """Record general options. Networks are traced in either `mode`."""
    require_known("set_context", options, _GENERAL.split())
    for name, keys in _CONFIGS.items():
        require_known(name, options.get(name, ()), keys.split())
    for scope in (options, options.get("jit_config", {})):
        one_of("jit_level", scope.get("jit_level", "O0"), ("O0", "O1", "O2"))
    one_of("device_target", options.get("device_target", "Ascend"), _TARGETS)
    if options.get("device_target") == "Davinci":
        options["device_target"] = "Ascend"
    if options.get("mode", GRAPH_MODE) not in (GRAPH_MODE, PYNATIVE_MODE):
        raise ValueError(f"mode must be GRAPH_MODE or PYNATIVE_MODE, not {options['mode']!r}.")
    _general.update(options)


def get_context(attr_key: str) -> Any:
    """A general option; None if it was never set."""
    require_known("get_context", [attr_key], _GENERAL.split())
    if attr_key == "mode":
        return _general.get("mode", release.current.defaults.get("mode", GRAPH_MODE))
    return _general.get(attr_key)


def _compiles() -> bool:
    """Whether MindSpore would compile a cell that is called."""
    return bool(get_context("mode") == GRAPH_MODE)


def set_auto_parallel_context(**options: Any) -> None:
    """Set parallel options, such as `parallel_mode` and `device_num`. A bad one changes nothing."""
    if "auto_parallel_search_mode" in options:
        options["search_mode"] = options.pop("auto_parallel_search_mode")
    if "full_batch" in options:
        batch = "full_batch" if options.pop("full_batch") else "data_parallel"
        options.setdefault("dataset_strategy", batch)
    for name, keys in _NESTED.items():
        for key, value in dict(options.pop(name, {})).items():
            one_of(f"A key of {name}", key, keys)
            options[key] = value
    for key, value in options.items():
        if key not in _DEFAULTS:
            raise ValueError(f"set_auto_parallel_context has no option {key!r}.")
        if (key in _FIXED and value != _FIXED[key]) or (key, value) == (
            "parallel_mode",
            "hybrid_parallel",
        ):
            raise Unsupported(f"{key}={value!r} is not supported.")
    require_known("comm_fusion", options.get("comm_fusion", ()), _FUSED)
    merged = _parallel | options
    one_of("parallel_mode", merged["parallel_mode"], MODES)
    one_of("communi_parallel_mode", merged["communi_parallel_mode"], _GROUP_MODES)
    one_of("pipeline_scheduler", merged["pipeline_scheduler"], SCHEDULERS)
    one_of("optimizer_level", merged["optimizer_level"], OPTIMIZER_LEVELS)
    at_least("pipeline_segments", merged["pipeline_segments"], 1)
    for key, low, high in (("device_num", 1, 4096), ("global_rank", 0, 4095)):
        if type(merged[key]) is not int:
            raise TypeError(f"{key} must be an int, not {merged[key]!r}.")
        if not low <= merged[key] <= high:
            raise ValueError(f"{key} must be from {low} to {high}, not {merged[key]}.")
    if _launch and merged["device_num"] not in (1, _launch["device_num"]):
        raise ValueError(
            f"device_num is set to {merged['device_num']}, but the script was started on "
            f"{_launch['device_num']} ranks."
        )
    Settings(**{key: merged[key] for key in _SETTINGS})
    _parallel.update(options)
    _given.update(options)


def get_auto_parallel_context(attr_key: str) -> Any:
    """A parallel option."""
    if attr_key == "full_batch":
        return _parallel["dataset_strategy"] == "full_batch"
    if attr_key == "parallel_optimizer_config":
        return {key: _option(key) for key in _OPTIMIZER_CONFIG}
    key = "search_mode" if attr_key == "auto_parallel_search_mode" else attr_key
    if key not in _parallel:
        raise ValueError(f"get_auto_parallel_context has no option {attr_key!r}.")
    return _option(key)


def _option(key: str) -> Any:
    return _parallel[key] if key in _given else release.current.defaults.get(key, _parallel[key])


def reset_auto_parallel_context() -> None:
    """Restore every parallel option. The algorithm parameters stay."""
    _parallel.update(_DEFAULTS | _launch)
    _given.clear()


_reset_auto_parallel_context = reset_auto_parallel_context


def _settings(**overrides: Any) -> Settings:
    """The context as Settings."""
    found = {"devices": _parallel["device_num"], "mode": _parallel["parallel_mode"]}
    if _given or release.current.name:  # otherwise the defaults are those of Settings
        found.update(zip(_SETTINGS, map(_option, _SETTINGS)), rules=release.current.rules)
        if _parallel["pipeline_segments"] > 1:  # each segment passes through all the stages
            found["pipeline_interleave"] = True
    found = {**found, **_algorithm, **overrides, **_imposed}
    plain = _IMMUTABLE.issuperset(map(type, found.values())) and "strategies" not in found
    return (_known_settings if plain else Settings)(**found)


@contextmanager
def _imposing(**options: Any) -> Iterator[None]:
    """Within the block these Settings hold, whatever the context or a call says. None is unset."""
    options = {key: value for key, value in options.items() if value is not None}
    Settings(**options)
    _imposed.update(options)
    try:
        yield
    finally:
        _imposed.clear()


@contextmanager
def _launched(devices: int, rank: int) -> Iterator[None]:
    """Within the block the context starts as that of one of so many ranks."""
    _launch.update(device_num=devices, global_rank=rank)
    reset_auto_parallel_context()
    try:
        yield
    finally:
        _launch.clear()
        reset_auto_parallel_context()


def __getattr__(name: str) -> Any:
    raise missing_name("context", name)
