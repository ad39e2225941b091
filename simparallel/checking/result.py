"""What a check that found no mismatch has to say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from simparallel.bus import Event
from simparallel.planner.rulebook import Hazard


@dataclass(frozen=True)
class Report:
    """The result of `sp.check`. It is true only if the verdict is "checked".

    The report of an `Inconclusive` is "inconclusive", with a `reason`. `worst_error` is the largest
    difference, as a fraction of the terms summed into its tensor (of an eighth of them, in a large
    product). `compared` counts tensors, `randomized` names those whose values were replaced, and
    `trace` is the last step's. `unproven` names the results whose end-to-end comparison showed
    nothing in some step: they were all zero, infinite or NaN, or rounding alone can move them by
    their own size. A check of per-rank code has no `plan`.
    """

    verdict: str
    reason: str
    worst_error: float
    steps: int
    compared: int
    randomized: tuple[str, ...]
    trace: tuple[Event, ...]
    plan: Any = None
    devices: int = 1
    unproven: tuple[str, ...] = ()

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        """The plan's hazards."""
        return self.plan.hazards if self.plan else ()

    def __bool__(self) -> bool:
        return self.verdict == "checked"

    def __str__(self) -> str:
        steps = "1 step" if self.steps == 1 else f"{self.steps} steps"
        lines = [
            f"{self.verdict}: {self.compared} tensors over {steps} on {self.devices} ranks, "
            f"worst error {self.worst_error:.1e}"
        ]
        if self.reason:
            lines.append(self.reason)
        lines += [f"hazard: {hazard}" for hazard in self.hazards]
        if self.unproven:
            more = f", and {len(self.unproven) - 3} more" if len(self.unproven) > 3 else ""
            lines.append(f"nothing shown end to end by {', '.join(self.unproven[:3])}{more}")
        return "\n".join(lines)
