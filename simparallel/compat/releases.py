"""The releases of MindSpore that the alias can follow, as a table of their differences."""

from __future__ import annotations

from simparallel.frontend.context import PYNATIVE_MODE
from simparallel.frontend.mindspore2.methods import METHODS
from simparallel.tracing.release import Release

# By the modules of `mindspore` that offer them, the modules of `frontend.mindspore2` with names.
# One that ends in "*" stands for all of 1.7's modules that start so.
_NEWER_NAMES = {
    "": "transforms initializers parallel serialization devices",
    "common* common.lazy_inline common.jit_config common.symbol": "transforms initializers",
    "communication.comm_func": "comm_func",
    "dataset": "dataset sources",
    "dataset.config": "dataset_config",
    "dataset.transforms dataset.vision": "vision",
    "mint": "mint",
    "mint.distributed": "distributed",
    "mint.nn": "mint_layers",
    "mint.nn.functional": "functional",
    "nn* nn.utils nn.utils.init": "layers wrappers",
    "ops* ops._primitive_cache ops.function ops.auto_generate ops.auto_generate.gen_ops_def "
    "ops.auto_generate.gen_ops_prim": "primitives extended fused functions transforms parallel "
    "composite absent",
    "parallel parallel.shard parallel.auto_parallel": "parallel",
    "parallel.nn parallel.nn.parallel_cell_wrapper": "wrappers",
    "runtime": "devices",
    "train* train.serialization": "serialization absent",
}

RELEASES = {
    "2": Release(
        name="2",
        version="2.10.0",
        rules="mindspore2",
        defaults={
            "mode": PYNATIVE_MODE,
            "search_mode": "recursive_programming",
            "fully_use_devices": False,
            "gradient_accumulation_shard": False,
        },
        methods=METHODS,
        modules={
            path: tuple([f"frontend.mindspore2.{source}" for source in sources.split()])
            for paths, sources in _NEWER_NAMES.items()
            for path in paths.split(" ")
        },
        shards_every_graph=True,
        results_per_rank=True,
        compiles_per_rank=True,
        bprop_stops_parameters=True,
        refuses_needless_reducer=True,
        strategies_spread=True,
        freezes_line_by_line=True,
        get_lr_counts=False,
    ),
    "1.7": Release(name="1.7"),
}
DEFAULT = "2"
