"""Which of simparallel's modules stand behind each of MindSpore's."""

from __future__ import annotations

import pkgutil

from simparallel.frontend import nn

# A module under `mindspore`, with the modules under `simparallel` in which its names are looked up.
MODULES: dict[str, tuple[str, ...]] = {}


def _group(package: str, children: str, *sources: str) -> None:
    MODULES[package] = sources
    MODULES.update({f"{package}.{child}": sources for child in children.split()})


def _frontend(names: str) -> list[str]:
    return [f"frontend.{name}" for name in names.split()]


_COMMON = ["compat.common", *_frontend("dtype initializer primitives.composite")]
_NN = ["frontend.nn", *(f"frontend.nn.{info.name}" for info in pkgutil.iter_modules(nn.__path__))]
_TRAIN = [*_frontend("model amp callback"), *_NN]

_group("", "", *_frontend("context parallel"), *_COMMON, *_TRAIN)
_group("common", "", *_COMMON)
_group("common.api", "", "compat.executor", "compat.common", "frontend.primitives.composite")
_group("common.dtype", "", "frontend.dtype")
_group("common.initializer", "", "frontend.initializer", "compat.common")
_group("common.parameter", "", "compat.common", "frontend.initializer")
_group("common.tensor", "", "compat.common")
_group("common.seed", "", "frontend.initializer")
_group("communication", "_comm_helper management", "frontend.communication")
_group("context", "", "frontend.context")
_group("dtype", "", "frontend.dtype")
_group("nn", "cell learning_rate_schedule metrics", *_NN)
_group("nn.layer", "activation basic container conv embedding normalization pooling", *_NN)
_group("nn.loss", "loss", *_NN)
_group("nn.optim", "adafactor adam ftrl lamb lars lazyadam momentum optimizer sgd", *_NN)
_group("nn.wrap", "cell_wrapper grad_reducer loss_scale", *_NN)
_group("ops", "composite functional primitive", "frontend.ops")
_group("ops.operations", "_inner_ops array_ops comm_ops math_ops nn_ops", "frontend.ops")
_group(
    "parallel",
    "_auto_parallel_context _cost_model_context _utils algo_parameter_config shard",
    "frontend.parallel",
    "compat.internals",
)
_group("train", "amp callback loss_scale_manager model", *_TRAIN)
