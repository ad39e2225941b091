"""`pytest --simparallel`: MindSpore's tests run on simparallel, and every job is checked."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from simparallel import compat
from simparallel.compat.releases import DEFAULT, RELEASES
from simparallel.frontend import context
from simparallel.host.files import write_atomically
from simparallel.host.text import printable
from simparallel.testing.watch import PLANS, Record, Watch

pytest_plugins = ["simparallel.torch.marker"]

FORMAT_VERSION = 1
_PROPERTY = "simparallel"
_OUTCOMES = ("passed", "skipped", "failed")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("simparallel")
    group.addoption(
        "--simparallel",
        action="store_true",
        help="import simparallel as mindspore, and check every compile and train call",
    )
    group.addoption(
        "--mindspore",
        choices=tuple(RELEASES),
        help=f"the release whose rules and numbers `mindspore` follows (default: {DEFAULT})",
    )
    group.addoption(
        "--simparallel-ranks", type=int, metavar="N", help="the device_num that a launcher gives"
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
        compat.install(early_config.known_args_namespace.mindspore or DEFAULT)
        early_config.add_cleanup(compat.uninstall)


def pytest_configure(config: pytest.Config) -> None:
    name = config.getoption("simparallel_json")
    path = config.invocation_params.dir / name if name else None
    plan = config.getoption("simparallel_plan")
    if not config.getoption("simparallel"):
        for flag in ("--mindspore", "--simparallel-ranks"):
            if config.getoption(flag) is not None:
                raise pytest.UsageError(f"{flag} needs --simparallel.")
        if path or plan != "none":
            raise pytest.UsageError(
                f"--simparallel-{'json' if path else 'plan'} needs --simparallel."
            )
        return
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise pytest.UsageError(f"--simparallel-json cannot write a file at {path}.")
    compat.install(config.getoption("mindspore") or DEFAULT)
    if (ranks := config.getoption("simparallel_ranks")) is not None:
        if ranks < 1:
            raise pytest.UsageError(f"--simparallel-ranks must be at least 1, not {ranks}.")
        stack = ExitStack()
        stack.enter_context(context._launched(ranks, 0))
        config.add_cleanup(stack.close)
    config.pluginmanager.register(_Verdicts(None if hasattr(config, "workerinput") else path, plan))


class _Verdicts:
    """Verdicts travel on the test reports, so they also arrive from pytest-xdist's workers."""

    def __init__(self, path: Path | None, plan: str) -> None:
        self.path, self.plan = path, plan
        self.watch = Watch()
        self.tests: dict[str, Record] = {}
        # The jobs that ran while each module was imported, which all its tests answer for.
        self.imports: dict[str, Watch] = {}
        # How many of the present test's unchecked jobs have been reported.
        self.reported = 0
        self.checked_nothing = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        with Watch(plan=self.plan) as self.imports[collector.nodeid]:
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.reported = 0
        with Watch(plan=self.plan) as self.watch:
            if imported := self.imports.get(item.nodeid.partition("::")[0]):
                self.watch.include(imported)
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self.watch.add_verdict_of(call.excinfo.value)
        summary, unchecked = self.watch.summary(), self.watch.unchecked
        failed = report.failed or self.tests.get(report.nodeid, {}).get("outcome") == "failed"
        if summary["verdict"] == "mismatch" and not failed:
            _overrule(report, "failed", f"Mismatch: {printable(summary['message'])}")
        elif report.passed and (
            (call.when == "call" and unchecked)
            or (call.when == "teardown" and len(unchecked) > self.reported)
        ):
            path, line, _ = report.location
            reason = f"Not checked: {printable(unchecked[0])}"
            _overrule(report, "skipped", (path, (line or 0) + 1, reason))
        if call.when == "call" or not report.passed:
            self.reported = len(unchecked)
        setattr(report, _PROPERTY, summary)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        before = self.tests.get(report.nodeid, {}).get("outcome", "passed")
        summary = getattr(report, _PROPERTY, {"verdict": "none", "worst_error": None})
        # Phases and subtests are reported one by one. Other plugins add outcomes, such as "rerun".
        outcomes = [x for x in (before, report.outcome) if x in _OUTCOMES]
        outcome = max(outcomes, key=_OUTCOMES.index)
        self.tests[report.nodeid] = {"id": report.nodeid, **summary, "outcome": outcome}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.path:
            document = {"version": FORMAT_VERSION, "tests": list(self.tests.values())}
            write_atomically(self.path, (json.dumps(document, indent=1) + "\n").encode())
        dry = session.config.getoption("setuponly", False) or not self.tests
        if session.exitstatus == pytest.ExitCode.OK and not dry:
            self.checked_nothing = not any(map(self._has_result, self.tests.values()))
            if self.checked_nothing and not hasattr(session.config, "workerinput"):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _has_result(self, test: Record) -> bool:
        """Whether some job of a test was checked, or was planned as the options ask."""
        asked = self.plan != "none" and test["outcome"] == "passed"
        return test["worst_error"] is not None or (asked and test["verdict"] == "planned")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = Counter(test["verdict"] for test in self.tests.values())
        errors = [
            test["worst_error"] for test in self.tests.values() if test["worst_error"] is not None
        ]
        line = (
            ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "no tests"
        )
        worst = f"; worst error {max(errors):.1e}" if errors else ""
        names = {test["mindspore"] for test in self.tests.values() if "mindspore" in test}
        release = "".join(f" [MindSpore {name}]" for name in names)
        terminalreporter.write_line(f"simparallel: {line}{worst}{release}")
        if self.checked_nothing:
            terminalreporter.write_line(
                "simparallel: no job was checked, so this run fails.", red=True
            )


def _overrule(report: pytest.TestReport, outcome: Any, explanation: Any) -> None:
    report.outcome, report.longrepr = outcome, explanation
    vars(report).pop("wasxfail", None)
