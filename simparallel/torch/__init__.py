"""Runs and checks unmodified PyTorch programs, with a process for each rank."""

from simparallel.torch.calling import check, run
from simparallel.torch.declarations import declare
from simparallel.torch.verdict import Verdict

__all__ = ["Verdict", "check", "declare", "run"]
