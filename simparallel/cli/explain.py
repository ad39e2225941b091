"""Show the plan of a script or a built-in model: strategies, collectives, memory and hazards.

The step is planned from shapes and not run. A script stops at its first plan on several ranks.
A PyTorch script has no plan: it is run, and its calls are shown.
Other arguments, and all after --, are passed on to it.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from simparallel import api, driver
from simparallel.arguments import require_positive
from simparallel.cli import _explain_torch
from simparallel.cli._models import MODELS
from simparallel.cli._script import add_release, run_script
from simparallel.frontend import context, nn, parallel
from simparallel.host.files import write_atomically
from simparallel.planner import Settings
from simparallel.planner.cluster import Cluster
from simparallel.planner.settings import MODES, RULEBOOKS, SEARCH_MODES
from simparallel.report import Plan, explain
from simparallel.report.plan import TOP, styled_lines

_OPTIONS = ("devices", "mode", "rules", "search_mode", "memory_limit", "time_limit", "strategies")
_DEVICES = 8
_MOST_DEVICES = 4096


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="SCRIPT.py|MODEL", help=f"models: {', '.join(MODELS)}")
    parser.set_defaults(passed_on=[])
    add_release(parser)
    add = parser.add_argument_group(
        "planning (these override a script's own settings)"
    ).add_argument
    add("--devices", type=int, metavar="N", help=f"ranks (for a model, {_DEVICES} by default)")
    add("--mode", choices=MODES, metavar="MODE", help="auto_parallel searches for strategies")
    add("--rules", choices=RULEBOOKS)
    add("--search-mode", choices=SEARCH_MODES, metavar="MODE", help="such as sharding_propagation")
    add("--memory-limit", metavar="SIZE", help="per rank, such as 16GB")
    add("--time-limit", type=float, metavar="SECONDS", help="of the search (default: 60)")
    add("--cluster", metavar="KEY=N,...", help="such as ranks_per_node=4,inter_node_bandwidth=1e10")
    add("--strategies", metavar="FILE", help="apply the strategies in this JSON file, by name")
    add("--batch", type=int, metavar="N", help="a model's global batch")
    add("--skip", type=int, default=0, metavar="N", help="let a script run past its first N plans")
    add = parser.add_argument_group("PyTorch").add_argument
    add("--ranks", "--nproc-per-node", "--nproc_per_node", metavar="N", help="the script's ranks")
    add("--steps", metavar="N", help="stop after N optimizer steps")
    add = parser.add_argument_group("output").add_argument
    add("--against", metavar="MODE|FILE", help="compare with another mode, or strategies file")
    add("--top", type=int, default=TOP, metavar="N", help=f"operators to list (default: {TOP})")
    add("--all", action="store_true", help="list every operator")
    add("--html", metavar="FILE", help="write a self-contained page")
    add("--json", metavar="FILE", help="write everything as JSON; - prints it in place of the text")
    add("--save-strategies", metavar="FILE", help="write the strategies, to edit and apply")


def run(arguments: argparse.Namespace, console: Console) -> int:
    require_positive(top=arguments.top)
    if arguments.skip < 0:
        raise ValueError(f"--skip must be 0 or more, not {arguments.skip}.")
    if arguments.target not in MODELS and _explain_torch.applies(arguments):
        _check_outputs(arguments)
        return _explain_torch.run(arguments, console)
    for name in ("ranks", "steps"):  # any other script may have such options of its own
        if (text := getattr(arguments, name)) is not None:
            arguments.passed_on += [f"--{name}", text]
    options = {key: value for key in _OPTIONS if (value := getattr(arguments, key)) is not None}
    if arguments.cluster is not None:
        options["cluster"] = _cluster(arguments.cluster)
    Settings(**options)
    other = _baseline(arguments.against, options)
    _check_outputs(arguments)
    plan = _plan(arguments, options)
    against = None if other is None else _plan(arguments, other)
    if plan.gap is None and (against is None or against.gap is None):
        for key in sorted(options.keys() & {"search_mode", "time_limit"}):
            raise ValueError(f"{_flag(key)} is for the search, so it needs --mode auto_parallel.")
    explanation = explain(plan, against)
    if arguments.html:
        write_atomically(arguments.html, explanation.html().encode())
    if arguments.save_strategies:
        plan.save_strategies(arguments.save_strategies)
    if arguments.json == "-":
        sys.stdout.write(explanation.json())
        return 0
    if arguments.json:
        write_atomically(arguments.json, explanation.json().encode())
    lines = styled_lines(explanation, None if arguments.all else arguments.top)
    shown = Text("\n").join(Text.assemble(*line) for line in lines)
    console.print(shown)
    return 0


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _baseline(against: str | None, options: dict[str, Any]) -> dict[str, Any] | None:
    """The options of the plan to compare with, which need not fit."""
    if against is None:
        return None
    if against not in MODES and not Path(against).is_file():
        raise FileNotFoundError(
            f"--against takes a strategies file or one of {', '.join(MODES)}, not {against!r}."
        )
    other = {key: options[key] for key in options.keys() - {"strategies", "memory_limit"}}
    other["mode" if against in MODES else "strategies"] = against
    Settings(**other)
    return other


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before a search that may take a minute, and so that no output replaces an input."""
    inputs = {
        "the script": None if arguments.target in MODELS else arguments.target,
        "the file of --against": None if arguments.against in MODES else arguments.against,
        "the file of --strategies": arguments.strategies,
    }
    taken = {Path(name).resolve(): what for what, name in inputs.items() if name}
    for flag in ("html", "json", "save_strategies"):
        name, option = getattr(arguments, flag), _flag(flag)
        if name is None or (flag, name) == ("json", "-"):
            continue
        path = Path(name).resolve()
        # A search may fill in the strategies file that it started from.
        if path in taken and (flag, taken[path]) != ("save_strategies", "the file of --strategies"):
            raise ValueError(f"{option} {name} would overwrite {taken[path]}.")
        if path.is_dir():
            raise IsADirectoryError(f"{option} needs the name of a file, not {name!r}.")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {name}: there is no folder {path.parent}.")
        taken[path] = f"the file of {option}"


def _cluster(text: str) -> Cluster:
    keys, figures = [field.name for field in dataclasses.fields(Cluster)], dict[str, Any]()
    for item in text.split(","):
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in keys:
            raise ValueError(f"--cluster has no key {key!r}. There are: {', '.join(keys)}.")
        if key in figures:
            raise ValueError(f"--cluster has {key} twice.")
        try:
            figures[key] = float(value)
        except ValueError:
            raise ValueError(f"--cluster needs a number for {key}, not {value!r}.") from None
    return Cluster(**figures)


def _plan(arguments: argparse.Namespace, options: dict[str, Any]) -> Plan:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The search for strategies stopped")  # the text says so
        if arguments.target in MODELS:
            if "strategies" not in options:  # the model's own, which the user did not write
                warnings.filterwarnings("ignore", "Strategies are ignored")
            return _of_model(arguments, options)
        if not Path(arguments.target).is_file():
            raise FileNotFoundError(
                f"There is no script at {arguments.target}. The models are: {', '.join(MODELS)}."
            )
        return _of_script(arguments, options)


def _of_model(arguments: argparse.Namespace, options: dict[str, Any]) -> Plan:
    if arguments.passed_on or arguments.skip or arguments.mindspore:
        extra = " ".join(arguments.passed_on) or ("--skip" if arguments.skip else "--mindspore")
        raise ValueError(f"The model {arguments.target} does not take {extra}.")
    if arguments.batch is not None:
        require_positive(batch=arguments.batch)
    options = {"devices": _DEVICES, **options}
    model = MODELS[arguments.target](options["devices"], options.get("mode") == "auto_parallel")
    optimizer = nn.Momentum(model.network.trainable_params(), 0.01, 0.9)
    inputs = model.inputs(arguments.batch)
    return api.plan(model.network, *inputs, optimizer=optimizer, **model.options | options)


class _Planned(BaseException):
    """Stops a script at its plan. It is no Exception, so that the script does not swallow it."""


class _Stopper(driver.Watcher):
    """Lets a script run past so many plans on several ranks, and stops it at the next."""

    def __init__(self, skip: int) -> None:
        self.plans: list[Plan] = []
        self._skip = skip

    def planned(self, plan: Plan) -> None:
        if plan.devices > 1:
            self.plans.append(plan)
            if len(self.plans) > self._skip:
                raise _Planned


def _of_script(arguments: argparse.Namespace, options: dict[str, Any]) -> Plan:
    if arguments.batch is not None:
        raise ValueError("--batch is for the built-in models; a script has its own inputs.")
    if options.get("devices") == 1 or options.get("mode") == "stand_alone":
        raise ValueError(
            "A script is explained at its first plan on several ranks, so with stand_alone mode or "
            "--devices 1 it would run to its end."
        )
    stopper = _Stopper(arguments.skip)
    plans = stopper.plans
    driver.watchers.append(stopper)
    try:
        if "devices" in options:  # what `get_group_size` answers, unless the script sets it
            context.set_auto_parallel_context(device_num=min(options["devices"], _MOST_DEVICES))
        with context._imposing(**options), redirect_stdout(sys.stderr):
            status = run_script(arguments.target, arguments.passed_on, arguments.mindspore)
    except _Planned:
        return plans[-1]
    finally:
        driver.watchers.remove(stopper)
        # With --against the script runs again, and must start as it did the first time.
        context.reset_auto_parallel_context()
        parallel.reset_algo_parameters()
        parallel.reset_cost_model_context()
    if len(plans) > arguments.skip:
        return plans[arguments.skip]
    ending = f"failed with status {status}" if status else "ended"
    raise ValueError(
        f"{arguments.target} {ending} after {len(plans)} plans on several ranks, so there is "
        "nothing to explain. It must compile, train, plan or check a network on 2 ranks or more."
    )
