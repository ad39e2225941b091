"""Which of simparallel's modules stand behind each of MindSpore's."""

from __future__ import annotations

_COMMON = ("tensor", "parameter", "dtype", "initializer")

# A module under `mindspore`, with the frontend modules in which its names are looked up.
MODULES: dict[str, tuple[str, ...]] = {
    "": (*_COMMON, "model", "context"),
    "common": _COMMON,
    "common.api": ("launch",),
    "common.dtype": ("dtype",),
    "common.initializer": ("initializer",),
    "common.parameter": ("parameter",),
    "common.seed": ("initializer",),
    "common.tensor": ("tensor",),
    "context": ("context",),
    "dtype": ("dtype",),
}


def _group(package: str, children: str, *sources: str) -> None:
    MODULES[package] = sources
    MODULES.update({f"{package}.{child}": sources for child in children.split()})


_group("nn", "cell", "nn")
_group("nn.layer", "activation basic container conv normalization pooling", "nn")
_group("nn.loss", "loss", "nn")
_group("nn.optim", "momentum optimizer", "nn")
_group("nn.wrap", "cell_wrapper", "nn")
_group("ops", "composite primitive", "ops")
_group("ops.operations", "array_ops math_ops nn_ops", "ops")
_group("parallel", "algo_parameter_config", "parallel")
_group("train", "model", "model")
