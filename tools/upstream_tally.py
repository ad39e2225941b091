"""Decides which results of MindSpore's parallel tests count, and tabulates them."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]
_OLDER = Path(__file__).with_name("upstream_labels.txt")
# By release, the files of labels. An earlier line stands before a later one.
LABELS = {"2": (_OLDER.with_name("upstream_labels_2.txt"), _OLDER), "1.7": (_OLDER,)}
COUNTED = {
    "checked": "executed sharded and unsharded, and equal",
    "planned": "planned, but not executed",
    "refused": "refused by the expected rule",
    "rejected": "raised the expected error, which is not about a strategy",
    "no job": "compiles nothing, and its assertions hold",
}
_UNCHECKED = {
    "rounding could hide": "rounding could hide a term of one of its sums",
    "zero, infinite or NaN": "all its outputs or gradients are zero, infinite or NaN",
    "set_auto_parallel": "a job that was meant for several ranks ran on one",
}
_KINDS = ("refused", "rejected", "no job", "hollow", "left")


class Label(NamedTuple):
    """A line of the table of labels: "pattern | kind | detail"."""

    pattern: str
    kind: str
    detail: str


class Judgement(NamedTuple):
    """`group` is one of COUNTED, or the cause for which a test does not count."""

    counts: bool
    group: str


def read_labels(path: Path) -> list[Label]:
    labels = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            pattern, kind, detail, *_ = [part.strip() for part in f"{line} | ".split(" | ")]
            if kind not in _KINDS:
                raise ValueError(f"{path.name}:{number}: {kind!r} is not one of {_KINDS}.")
            labels.append(Label(pattern, kind, detail))
    return labels


def judge(record: Record, labels: Iterable[Label]) -> Judgement:
    """A pass counts by itself only if every job was checked or planned and nothing was raised."""
    mine = [label for label in labels if fnmatch.fnmatchcase(record["id"], label.pattern)]
    said = {label.kind: label.detail for label in reversed(mine)}
    verdict = record.get("verdict", "none")
    if verdict == "mismatch":
        return Judgement(False, "MISMATCH")
    if record["outcome"] == "skipped":
        return Judgement(False, said.get("left") or _why_skipped(record))
    if record["outcome"] != "passed":
        return Judgement(False, said.get("left") or f"Unlabelled failure: {_cause(record)}")
    if "hollow" in said:
        return Judgement(False, said["hollow"])
    raised = [*record.get("caught", ()), *record.get("errors", ())]
    if verdict == "unsupported" or any(error.startswith("Unsupported") for error in raised):
        return Judgement(False, f"Swallows Unsupported: {_cause(record)}")
    if verdict == "refused":
        found = f"{record['operator']} {record['rule']}".strip()
        if said.get("refused") != found:
            return Judgement(False, f"Unexpected refusal: {found}")
        if any(f"(rule {record['rule']})" not in error for error in raised):
            return Judgement(False, f"Unexpected error beside the refusal: {found}")
        return Judgement(True, "refused")
    if raised:
        if not all(re.search(said.get("rejected", "(?!)"), error) for error in raised):
            return Judgement(False, f"Unexpected error: {_cause(record)}")
        return Judgement(True, "rejected")
    if "refused" in said or "rejected" in said:
        return Judgement(False, "Should have raised")
    if verdict in ("checked", "planned"):
        return Judgement(True, verdict)
    if "no job" in said and "message" not in record:
        return Judgement(True, "no job")
    if "message" in record:
        return Judgement(False, _why_skipped(record))
    return Judgement(False, "Passes, but has no job")


def _why_skipped(record: Record) -> str:
    """The plugin skips a test of which a job is unchecked. A test may also skip itself."""
    message = record.get("message", "")
    if not message and not record.get("errors"):
        return "Skips itself"
    for words, cause in _UNCHECKED.items():
        if words in message:
            return f"Not checked: {cause}"
    return f"Not checked: {_cause(record)}"


def _cause(record: Record) -> str:
    """A message without the parts that differ between tests with one cause."""
    texts = [record.get("error"), record.get("message"), *record.get("caught", ())]
    texts += record.get("errors", ())
    text = next(filter(None, texts), "no job").partition("\n")[0]
    if rule := re.search(r"^StrategyError: (\w+).*(\(rule [^)]*\))", text):
        return f"{rule[1]} refused {rule[2]}"
    return re.sub(r" at \S+:\d+|\d+", "", text)[:130]


def tabulate(records: Mapping[str, Record], labels: list[Label], names: bool) -> Iterator[str]:
    """The lines of a Markdown report. With `names` it lists the tests that do not count."""
    groups: dict[Judgement, list[str]] = defaultdict(list)
    for test, record in records.items():
        groups[judge(record, labels)].append(test)
    counted = [test for (counts, _), tests in groups.items() if counts for test in tests]
    mismatches = len(groups.get(Judgement(False, "MISMATCH"), ()))
    passed = sum(record["outcome"] == "passed" for record in records.values())
    yield f"{len(records)} tests: {passed} pass, {len(counted)} count, {mismatches} mismatch.\n"
    yield _by_function(records, set(counted))
    if methods := [test for test in records if test.count("::") > 1]:
        among = len(set(methods).intersection(counted))
        yield f"{len(methods)} of the tests are methods of classes, and {among} of those count.\n"
    yield "| Counted as | Tests | Meaning |\n|---|---:|---|"
    for group, meaning in COUNTED.items():
        yield f"| {group} | {len(groups.get(Judgement(True, group), ()))} | {meaning} |"
    yield "\n| Not counted | Tests |\n|---|---:|"
    for (counts, cause), tests in sorted(groups.items(), key=lambda item: -len(item[1])):
        if not counts:
            yield f"| {cause} | {len(tests)} |" + (f" {_shorten(tests)}" if names else "")
    checked = [records[test] for test in groups.get(Judgement(True, "checked"), ())]
    hazards = Counter(kind for x in checked for kind in {h["kind"] for h in x["hazards"]})
    yield "\n| Hazard | Checked tests |\n|---|---:|"
    for kind, count in hazards.most_common():
        yield f"| `{kind}` | {count} |"
    if checked:
        single = sum(record["devices"] == 1 for record in checked)
        worst = max(record["worst_error"] for record in checked)
        moving = sum(record["collectives"] > 0 for record in checked)
        yield f"\nOf the checked tests, {moving} communicate and {single} run on one rank."
        yield f"The worst error is {worst:.1e}."
    commits = Counter(record.get("commit") or "unknown" for record in records.values())
    seconds = sum(record.get("seconds", 0) for record in records.values())
    listed = ", ".join(f"{commit} ({count})" for commit, count in commits.most_common())
    yield f"CPU time: {seconds:.0f} s. Commits: {listed}."


def _by_function(records: Mapping[str, Record], counted: set[str]) -> str:
    """A function counts if all its cases do. Methods of classes are left out."""
    cases = defaultdict(list)
    for test in records:
        if (name := test.partition("[")[0]).count("::") == 1:
            cases[name].append(test)
    whole = [tests for tests in cases.values() if counted.issuperset(tests)]
    executed = sum(all(_ran_sharded(records[test]) for test in tests) for tests in whole)
    return (
        f"{len(cases)} functions: {len(whole)} count, and {executed} of those are executed on "
        "several ranks.\n"
    )


def _ran_sharded(record: Record) -> bool:
    return record.get("verdict") == "checked" and record["devices"] > 1


def _shorten(tests: list[str]) -> str:
    by_file = defaultdict(list)
    for test in tests:
        by_file[test.partition("::")[0]].append(test)
    return " ".join(x[0] + (f"(+{len(x) - 1})" if x[1:] else "") for x in by_file.values())
