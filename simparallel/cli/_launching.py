"""The options that say how many ranks a script has: ours, and those of torchrun."""

from __future__ import annotations

import argparse
import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

from simparallel.arguments import require_positive
from simparallel.errors import Unsupported
from simparallel.ranks.forked.host import TIME_LIMIT
from simparallel.ranks.forked.script import Script
from simparallel.torch.world import World

if TYPE_CHECKING:
    from simparallel.torch.launch import Outcome
    from simparallel.torch.scripts import Runner

# These tell torchrun where to meet, how often to retry and where to keep logs.
_WITHOUT_EFFECT = """rdzv-backend rdzv-endpoint rdzv-conf local-addr max-restarts monitor-interval
    start-method log-dir redirects tee logs-specs"""
_SHORT = {"redirects": ["-r"], "tee": ["-t"]}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("ranks (these go before the script)").add_argument
    add("--ranks", type=int, metavar="N", help="run the script in N processes, one for each rank")
    add("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"how long a rank may run without a collective (default: {TIME_LIMIT:g})",
    )
    add = parser.add_argument_group(
        "torchrun's (its rendezvous and log flags are taken too)"
    ).add_argument
    add(*_spelt("nproc-per-node"), metavar="N", help="the ranks of each node")
    add("--nnodes", metavar="N", help="the nodes, all of which run here")
    add("-m", "--module", action="store_true", help="the script is a module's name")
    add(*_spelt("local-ranks-filter"), metavar="0,1", help="show only these local ranks' output")
    for name in ("standalone", "no-python", "run-path"):
        add(*_spelt(name), action="store_true", help=argparse.SUPPRESS)
    for name in ("node-rank", "master-port"):
        add(*_spelt(name), type=int, help=argparse.SUPPRESS)
    for name in ("master-addr", "rdzv-id", "role", *_WITHOUT_EFFECT.split()):
        add(*_spelt(name), *_SHORT.get(name, ()), help=argparse.SUPPRESS)


def _spelt(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def world(arguments: argparse.Namespace) -> World | None:
    """The world that the options ask for, if they ask for one."""
    if arguments.no_python:
        raise Unsupported("--no-python is not supported: simparallel runs Python scripts.")
    if arguments.node_rank:
        raise ValueError("Every node runs on this machine, so give no --node-rank, or 0.")
    nodes = _number("--nnodes", arguments.nnodes) or 1
    per_node = _number("--nproc-per-node", arguments.nproc_per_node)
    if arguments.ranks is not None:
        require_positive(**{"--ranks": arguments.ranks})
        per_node = per_node or arguments.ranks // nodes
        if per_node * nodes != arguments.ranks:
            raise ValueError(f"--ranks {arguments.ranks} is not {nodes} times {per_node} a node.")
    if per_node is None and arguments.nnodes is None and not arguments.standalone:
        return None
    given = {
        "address": arguments.master_addr,
        "port": arguments.master_port,
        "run_id": arguments.rdzv_id,
        "role": arguments.role,
    }
    return World(per_node or 1, nodes, **{key: value for key, value in given.items() if value})


def _number(flag: str, text: str | None) -> int | None:
    """Of an elastic range such as 1:4, the most."""
    if text is None:
        return None
    digits = text.rpartition(":")[2]
    if not digits.isdecimal() or int(digits) < 1:
        raise ValueError(f"{flag} takes a positive number, not {text!r}. No GPUs are counted here.")
    return int(digits)


def is_torch(script: Script, *, launched: bool) -> bool:
    """Whether a script is PyTorch's. One that names no framework is, if `launched` on ranks."""
    names = script.imports()
    tops = {name.partition(".")[0] for name in names if not name.startswith("simparallel.torch")}
    if "mindspore" in tops or ("simparallel" in tops and "torch.distributed" not in names):
        return False
    return "torch" in tops or script.is_module or launched


def run_torch(script: Script, arguments: argparse.Namespace, runner: Runner) -> list[Outcome]:
    """The outcome of each set of ranks that the script was run on, or spawned."""
    from simparallel.torch import scripts
    from simparallel.torch.launch import Launch

    asked = world(arguments)
    if arguments.steps is not None:
        require_positive(**{"--steps": arguments.steps})
    limit = TIME_LIMIT if arguments.timeout is None else arguments.timeout
    launch = Launch(
        asked or World(scripts.DEVICES), limit, arguments.steps, _muted(arguments, asked)
    )
    for name in sorted(script.imports()):  # once, and not in every rank
        if name.startswith("torch.") and not name.startswith("torch.testing"):
            with suppress(ImportError):
                importlib.import_module(name)
    return (scripts.run_on_ranks if asked else scripts.run_once)(script, launch, runner)


def _muted(arguments: argparse.Namespace, asked: World | None) -> frozenset[int]:
    if not arguments.local_ranks_filter or asked is None:
        return frozenset()
    words = [word.strip() for word in arguments.local_ranks_filter.split(",")]
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"--local-ranks-filter takes numbers such as 0,1, not {words}.")
    shown = set(map(int, words))
    return frozenset(rank for rank in range(asked.size) if rank % asked.per_node not in shown)
