"""Train a built-in sharded network, and check it against the unsharded run."""

from __future__ import annotations

import argparse
import importlib
import pkgutil

from rich.console import Console

from simparallel.arguments import require_positive
from simparallel.cli import _demo_torch, _demos
from simparallel.cli._training import train_and_check


def configure(parser: argparse.ArgumentParser) -> None:
    names = [module.name for module in pkgutil.iter_modules(_demos.__path__)]
    parser.add_argument("model", nargs="?", default="convnet", choices=names)
    parser.add_argument("--steps", type=int, help="training steps (default: the demo's own)")


def run(arguments: argparse.Namespace, console: Console) -> int:
    if arguments.model == "torch":
        return _demo_torch.run(arguments.steps, console)
    if arguments.steps is not None:
        require_positive(steps=arguments.steps)
    demo = importlib.import_module(f"{_demos.__name__}.{arguments.model}")
    return train_and_check(demo.build, arguments.steps, console)
