"""A pytest plugin that stores each test's result as it ends, so that a run can be resumed."""

from __future__ import annotations

import contextlib
import json
import signal
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

FORMAT_VERSION = 1
NOT_RUN = "not run"
Record = dict[str, Any]


def load(results: Path) -> dict[str, Record]:
    """The last record of each test, by "file.py::name", and of each file that did not import."""
    records = {}
    for path in sorted(results.glob("*.jsonl")):
        for line in path.read_text().splitlines():
            record = json.loads(line)
            if record["version"] != FORMAT_VERSION:
                raise ValueError(f"{path} has version {record['version']}, not {FORMAT_VERSION}.")
            records[record["id"]] = record
    return records


def store(results: Path, record: Record) -> None:
    name = record["id"].partition("::")[0].removesuffix(".py")
    with (results / f"{name}.jsonl").open("a") as file:
        print(json.dumps({"version": FORMAT_VERSION, **record}), file=file)


def forget(results: Path, tests: Iterable[str]) -> None:
    """Mark these tests as waiting to be run."""
    for test in tests:
        store(results, {"id": test, "outcome": NOT_RUN, "error": "Not run."})


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path)
    parser.addoption("--commit", default="")
    parser.addoption("--cpu-seconds", type=float, default=0)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config))


def _test_id(nodeid: str) -> str:
    file, colons, name = nodeid.partition("::")
    return Path(file).name + colons + name


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:600]


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.results: Path = config.getoption("results")
        self.commit, self.limit = config.getoption("commit"), config.getoption("cpu_seconds")
        self.record: Record = {}

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> None:
        if call.excinfo is None:
            return
        error = call.excinfo.value
        if call.when != "collect":
            self.record.setdefault("error", _describe(error))
            return
        record = {"id": _test_id(node.nodeid), "commit": self.commit, "outcome": "failed"}
        store(self.results, record | {"error": _describe(error.__cause__ or error)})

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        done = {test for test, x in load(self.results).items() if x["outcome"] != NOT_RUN}
        items[:] = [item for item in items if _test_id(item.nodeid) not in done]
        forget(self.results, [_test_id(item.nodeid) for item in items])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.record = {"id": _test_id(item.nodeid), "commit": self.commit, "outcome": "passed"}
        # This stands if the process dies, so that the next one goes on after this test.
        store(self.results, self.record | {"outcome": "failed", "error": "The process died."})
        start = time.process_time()
        try:
            result = yield
        except KeyboardInterrupt:
            forget(self.results, {self.record["id"]})
            raise
        store(self.results, self.record | {"seconds": round(time.process_time() - start, 2)})
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        signal.signal(signal.SIGPROF, self._give_up)
        signal.setitimer(signal.ITIMER_PROF, self.limit)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(pytest, "raises", self._noting(pytest.raises))
                return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _give_up(self, *_: object) -> None:
        pytest.fail(f"It took more than {self.limit:g} s of CPU.")

    def _noting(self, raises: Any) -> Any:
        """`pytest.raises`, which also records what it caught."""

        @contextlib.contextmanager
        def noting(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with raises(*args, **kwargs) as info:
                yield info
            self.record.setdefault("caught", []).append(_describe(info.value))

        return noting

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.record.update(getattr(report, "simparallel", {}))
        if not report.passed:
            self.record["outcome"] = report.outcome
