"""Runs a program on its ranks with its twin beside them."""

from __future__ import annotations

import os
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, dataloader

from simparallel.errors import CollectiveError, RankError
from simparallel.layout.names import show_ranks
from simparallel.ranks.forked import link as links
from simparallel.ranks.forked.frames import last_user_site
from simparallel.ranks.forked.host import Host
from simparallel.torch import keys, rank
from simparallel.torch.cuda import placement
from simparallel.torch.declarations import Declaration, Declared
from simparallel.torch.launch import Launch, Outcome, conclude
from simparallel.torch.twin import records, taps
from simparallel.torch.twin.follower import Twin
from simparallel.torch.twin.recorder import Recorder
from simparallel.torch.twin.records import Findings
from simparallel.torch.twin.relay import Relay
from simparallel.torch.twin.sandbox import Sandbox
from simparallel.torch.twin.understudy import Understudy

Program = Callable[[int], Any]


@dataclass(frozen=True)
class Check:
    """How to check. `twin` takes the place of the program itself on one rank.

    `progress` is told each step that has been checked. Without `dropout` it is only turned off.
    """

    twin: Program | None = None
    same_program: bool = True
    declarations: tuple[Declaration, ...] = ()
    progress: Callable[[int], None] = lambda step: None
    dropout: bool = True

    def __call__(self, program: Program, alone: Program, launch: Launch) -> Outcome:
        twin, declared = self.twin or alone, Declared(self.declarations)

        def without_dropout() -> Relay:
            """The user's own run waits meanwhile, so that neither finds the other's files."""
            hidden = Relay(launch.world.size, declared, self.progress)
            unseen = replace(launch, muted=frozenset(range(launch.world.size)))
            outcome = self._run(program, twin, unseen, hidden, dropout=False, hidden=True)
            if isinstance(outcome.error, RankError):
                hidden.findings.doubts.append(f"With dropout off: {outcome.error}")
            elif outcome.error and not isinstance(outcome.error, CollectiveError):
                raise outcome.error
            return hidden

        relay = Relay(launch.world.size, declared, self.progress, without_dropout)
        outcome = self._run(program, twin, launch, relay, dropout=self.dropout, hidden=False)
        outcome.findings = _findings(relay)
        outcome.findings.declared |= declared.matched
        return outcome

    def _run(
        self,
        program: Program,
        twin: Program,
        launch: Launch,
        relay: Relay,
        *,
        dropout: bool,
        hidden: bool,
    ) -> Outcome:
        ranks = launch.world.size

        def live(number: int) -> Any:
            declared = Declared(self.declarations)
            if number == ranks:
                side = Twin(ranks, declared, same_program=self.same_program)
                return _live_as_twin(twin, side, launch, os.path.join(folder, "twin"))
            recorder = Recorder(declared, dropout=dropout)
            launch.enter(launch.world, number, recorder)
            taps.install(recorder)
            if hidden:
                Sandbox(os.path.join(folder, "ranks")).install()
            ending = rank.run(program, number)
            recorder.finish()
            return ending

        services = {keys.SERVICE: keys.Stores(), records.SERVICE: relay}
        host = Host(ranks, limit=launch.limit, services=services, muted=launch.muted, aides=1)
        with tempfile.TemporaryDirectory(prefix="simparallel-") as folder:
            return conclude(host, live, relay.require_no_drift)


def _live_as_twin(program: Program, twin: Twin, launch: Launch, folder: str) -> None:
    launch.enter(replace(launch.world, per_node=1, nodes=1, first=launch.world.size), 0, twin)
    if launch.torchrun:  # it is the same machine; a script that spawns counts its GPUs for ranks
        placement.installed = launch.world.per_node
    taps.install(twin)
    # It gets the ranks' batches, and a probe could not share its workers.
    DataLoader._get_iterator = _without_workers  # type: ignore[method-assign, assignment]
    understudy = Understudy()
    if understudy.called:
        twin.await_ranks()
    sandbox = Sandbox(folder + "-again" if understudy.called else folder)
    sandbox.install()
    twin.take_snapshot()
    try:
        rank.run(program, 0)
    except BaseException as error:
        assert links.current
        if sandbox.is_used and not (twin.has_heard or understudy.called):
            understudy.call()
        what = f"exit status {error.code}" if isinstance(error, SystemExit) else _first_line(error)
        links.current.fail(f"fails{last_user_site(error)} with {what}.")
    twin.finish()


def _first_line(error: BaseException) -> str:
    line = textwrap.shorten(str(error).strip().partition("\n")[0], 200)
    return type(error).__name__ + (f": {line.rstrip('.')}" if line else "")


def _without_workers(loader: Any) -> Any:
    loader.num_workers, loader.timeout = 0, 0
    vars(loader)["persistent_workers"] = False
    return dataloader._SingleProcessDataLoaderIter(loader)


def _findings(relay: Relay) -> Findings:
    judged = relay.other or relay
    findings = judged.findings
    if judged.twin_failure and (findings.steps < judged.steps or not findings.steps):
        findings.doubts.append(
            f"On one rank the script {judged.twin_failure} Give the twin its own arguments with "
            "--twin-args, or its own script with --twin."
        )
        if parted := judged.drift.parted():
            findings.notes.append(
                f"{parted[-1]} starts equal on several ranks and then differs, as replicas must "
                "not and shards may."
            )
        elif judged.steps:
            findings.notes.append("No replica drifted.")
    elif not judged.steps:
        findings.doubts[:] = [
            "The script took no optimizer step. If another function updates the parameters, name "
            'it with declare.step("module:function"). If it does not train, use '
            "--check collectives."
        ]
    if findings.steps and not findings.has_gradient:
        findings.hazards["zero"] = "Every gradient is zero, which no wrong reduction could change."
    alike = [group for group, same in judged.alike.items() if same]
    if alike and "copies" not in findings.hazards:
        findings.hazards.setdefault(
            "samples",
            f"{show_ranks(alike[0]).capitalize()} reduce gradients that are already equal, so "
            "they read the same samples. A DistributedSampler gives each its own.",
        )
    if relay.other:
        findings.notes.append(
            "Dropout was off for the comparison, which ran apart. With it on, no replica drifted."
        )
        _look_at_masks(relay, findings)
    return findings


def _look_at_masks(relay: Relay, findings: Findings) -> None:
    inputs: dict[bytes, set[bytes]] = {}
    for drops in relay.drops.values():
        inputs.setdefault(drops.generator, set()).add(drops.input)
    if any(len(different) > 1 for different in inputs.values()):
        findings.hazards["masks"] = (
            "Ranks draw the same dropout masks for different data, because they share a seed."
        )
