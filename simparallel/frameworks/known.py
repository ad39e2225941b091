"""A file of known failures: one cause on each line, as a failure prints it, and # for remarks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from simparallel.frameworks.framework import FRAMEWORKS
from simparallel.host.files import write_atomically

VERSION_LINE = "version 1"


def read(path: str | os.PathLike[str]) -> frozenset[str]:
    causes = set()
    for number, line in enumerate(_text(path).splitlines(), 1):
        entry = " ".join(line.partition("#")[0].split())
        if re.fullmatch(r"version \d+", entry) and entry != VERSION_LINE:
            raise ValueError(f"{path} has {entry}, and this release reads {VERSION_LINE}.")
        if entry not in ("", VERSION_LINE):
            against, _, cause = entry.partition(":")
            if against.strip() not in FRAMEWORKS or not cause or not cause.isprintable():
                raise ValueError(
                    f"Line {number} of {path} is no cause: {entry!r}. A cause is written as a "
                    "failure prints it, such as 'dtensor: aten.gather'."
                )
            causes.add(f"{against.strip()}: {cause.strip()}")
    return frozenset(causes)


def add(path: str | os.PathLike[str], causes: Iterable[str]) -> None:
    """Append these to the file, which is made if there is none."""
    lines = _text(path).splitlines() if Path(path).exists() else [VERSION_LINE]
    write_atomically(path, "".join(f"{line}\n" for line in [*lines, *sorted(causes)]).encode())


def _text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8.") from None
