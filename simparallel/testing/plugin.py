"""`pytest --simparallel`: MindSpore's tests run on simparallel, and every job is checked."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from simparallel import compat
from simparallel.host.files import write_atomically
from simparallel.testing.watch import PLANS, Record, Watch

FORMAT_VERSION = 1
_PROPERTY = "simparallel"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("simparallel")
    group.addoption(
        "--simparallel",
        action="store_true",
        help="import simparallel as mindspore, and check every compile and train call",
    )
    group.addoption("--simparallel-json", metavar="FILE", help="write each test's verdict to FILE")
    group.addoption(
        "--simparallel-plan",
        choices=PLANS,
        default="none",
        help="the jobs that are only planned, and not run: all, or those too large to check",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.simparallel:
        compat.install()
        early_config.add_cleanup(compat.uninstall)


def pytest_configure(config: pytest.Config) -> None:
    name = config.getoption("simparallel_json")
    path = config.invocation_params.dir / name if name else None
    plan = config.getoption("simparallel_plan")
    if not config.getoption("simparallel"):
        if path or plan != "none":
            raise pytest.UsageError(
                f"--simparallel-{'json' if path else 'plan'} needs --simparallel."
            )
        return
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise pytest.UsageError(f"--simparallel-json cannot write a file at {path}.")
    compat.install()
    config.pluginmanager.register(_Verdicts(None if hasattr(config, "workerinput") else path, plan))


class _Verdicts:
    """Verdicts travel on the test reports, so they also arrive from pytest-xdist's workers."""

    def __init__(self, path: Path | None, plan: str) -> None:
        self.path, self.plan = path, plan
        self.watch = Watch()
        self.tests: dict[str, Record] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        with Watch(plan=self.plan) as self.watch:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self.watch.add_error(call.excinfo.value)
        summary = self.watch.summary()
        failed = report.failed or self.tests.get(report.nodeid, {}).get("outcome") == "failed"
        if summary["verdict"] == "mismatch" and not failed:
            report.outcome, report.longrepr = "failed", f"Mismatch: {summary['message']}"
            vars(report).pop("wasxfail", None)
        setattr(report, _PROPERTY, summary)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        before = self.tests.get(report.nodeid, {}).get("outcome", "passed")
        summary = getattr(report, _PROPERTY, {"verdict": "none", "worst_error": None})
        outcome = before if report.passed else report.outcome
        self.tests[report.nodeid] = {"id": report.nodeid, **summary, "outcome": outcome}

    def pytest_sessionfinish(self) -> None:
        if self.path:
            document = {"version": FORMAT_VERSION, "tests": list(self.tests.values())}
            write_atomically(self.path, (json.dumps(document, indent=1) + "\n").encode())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = Counter(test["verdict"] for test in self.tests.values())
        errors = [
            test["worst_error"] for test in self.tests.values() if test["worst_error"] is not None
        ]
        line = (
            ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "no tests"
        )
        worst = f"; worst error {max(errors):.1e}" if errors else ""
        terminalreporter.write_line(f"simparallel: {line}{worst}")
