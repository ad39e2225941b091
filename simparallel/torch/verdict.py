"""What a run of a PyTorch program comes to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from simparallel.errors import CollectiveError, Inconclusive, Mismatch
from simparallel.report.words import counted
from simparallel.torch.declarations import Declaration
from simparallel.torch.twin.records import Findings

if TYPE_CHECKING:
    from simparallel.torch.launch import Outcome

FORMAT_VERSION = 1
_NO_RANKS = (
    "The script ran once and started no ranks. Say how many it has with --ranks, or with "
    "torchrun's --nproc-per-node."
)
_STREAMS = "The script uses CUDA streams, which run in order here: a race between them is not seen."


@dataclass(frozen=True)
class Verdict:
    """`verdict` is "checked", "mismatch", "inconclusive" or "refused", and `message` says why.

    `calls` counts the collectives and messages that met. `steps` optimizer steps of `parameters`
    tensors were compared with the twin's, and `worst_error` is the largest relative error of a
    step's gradient. `hazards` are legal but suspect, by kind.
    """

    verdict: str
    message: str
    ranks: int
    calls: int
    steps: int = 0
    parameters: int = 0
    elements: int = 0
    worst_error: float = 0.0
    hazards: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    declarations: tuple[str, ...] = ()
    error: Exception | None = field(default=None, repr=False, compare=False)

    def document(self) -> dict[str, Any]:
        """The verdict as `--json` writes it."""
        fields = asdict(replace(self, error=None))
        del fields["error"]
        fault = None
        if isinstance(self.error, Mismatch):
            names = {"operator": "parameter", "step": "step", "ranks": "ranks", "cause": "cause"}
            fault = {new: getattr(self.error, old) for old, new in names.items()}
        return {"version": FORMAT_VERSION, **fields, "fault": fault}


def of_outcomes(outcomes: Sequence[Outcome], declarations: Sequence[Declaration] = ()) -> Verdict:
    """Of a script's several spawns, the first verdict that is no pass, or else the last."""
    verdicts = [_of_outcome(outcome, declarations) for outcome in outcomes]
    return next((x for x in verdicts if x.error), verdicts[-1])


def _of_outcome(outcome: Outcome, declarations: Sequence[Declaration]) -> Verdict:
    ranks, calls = outcome.log.ranks, outcome.log.total
    findings: Findings = outcome.findings or Findings()
    notes = (*findings.notes, *([_STREAMS] if outcome.streams else []))
    done = f"{counted(calls, 'call')} matched"
    if findings.steps:
        done = (
            f"{counted(findings.steps, 'step')} of {counted(findings.parameters, 'parameter')} "
            f"compared with the unsharded twin (worst error {findings.worst_error:.1e}), and {done}"
        )
    error = outcome.error
    unmatched = [str(x) for x in declarations if str(x) not in findings.declared]
    if error is None and unmatched and not findings.doubts:
        error = ValueError(f"{unmatched[0]} matches nothing in the script.")
    if error is None and (doubt := _doubt(outcome, findings)):
        checked = f"\nOn {ranks} ranks, {done}." if ranks > 1 and calls else ""
        if outcome.findings and not findings.steps and checked:
            checked += " Gradients were not compared."
        unused = [f"{name} matched nothing." for name in unmatched]
        error = Inconclusive(" ".join([doubt + checked, *notes, *unused]))
    return Verdict(
        verdict=_word(error),
        message=str(error) if error else f"checked on {ranks} ranks: {done}",
        ranks=ranks,
        calls=calls,
        steps=findings.steps,
        parameters=findings.parameters,
        elements=findings.elements,
        worst_error=findings.worst_error,
        hazards=findings.hazards,
        notes=notes,
        declarations=tuple(map(str, declarations)),
        error=error,
    )


def _doubt(outcome: Outcome, findings: Findings) -> str:
    if outcome.log.ranks == 1:
        return (
            _NO_RANKS
            if outcome.launcher
            else "On one rank nothing is sharded. Give --ranks 2 or more."
        )
    if findings.doubts:
        return "\n".join(findings.doubts)
    if not outcome.log.total and not findings.steps:
        return "The ranks made no call to each other, so nothing was checked."
    return ""


def _word(error: Exception | None) -> str:
    if error is None:
        return "checked"
    if isinstance(error, Mismatch | CollectiveError):
        return "mismatch"
    return "inconclusive" if isinstance(error, Inconclusive) else "refused"
