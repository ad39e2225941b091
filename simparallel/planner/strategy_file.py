"""Strategies by operator name: reading and saving them."""

from __future__ import annotations

import json
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from simparallel.host.files import write_atomically

FORMAT, VERSION = "simparallel-strategies", 1
Counts = tuple[tuple[int, ...], ...]
# Strings, and the punctuation that gives JSON its structure.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\]:]')


class Named(NamedTuple):
    """One operator's strategy. `origin` says where it was written, for messages.

    An `out_strategy` of None is not mentioned, and an empty one removes that in the code.
    """

    name: str
    strategy: Counts
    out_strategy: Counts | None = None
    origin: str = "strategies="


def named(source: Any) -> tuple[Named, ...]:
    """The strategies in a file, or in a mapping from operator names."""
    if isinstance(source, str | os.PathLike):
        return read(source)
    if isinstance(source, tuple) and all(isinstance(item, Named) for item in source):
        return source
    if not isinstance(source, Mapping):
        raise TypeError(
            f"strategies must be a path, or a dict of strategies by operator name, not {source!r}."
        )
    return tuple(_entry(name, value, "strategies=") for name, value in source.items())


def read(path: str | os.PathLike[str]) -> tuple[Named, ...]:
    """Read a strategies file in UTF-8, UTF-16 or UTF-32, with any line endings."""
    label = os.fspath(path)
    text = _decode(Path(path).read_bytes(), label)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{label}, line {error.lineno}, column {error.colno}"
        raise ValueError(f"{place}: this is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise ValueError(f"{label}: this JSON nests too deeply, or has a huge number.") from None
    places: dict[tuple[str, ...], int] = {}
    for keys, line in _keys(text):
        if keys in places:
            raise ValueError(
                f"{label}, line {line}: {keys[-1]!r} is given twice, first on line {places[keys]}."
            )
        places[keys] = line

    def at(*keys: str) -> str:
        return f"{label}, line {places.get(keys, 1)}"

    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{at("format")}: a strategies file has "format": "{FORMAT}".')
    version = document.get("version")
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"{at('version')}: this release reads version {VERSION}, not {json.dumps(version)}."
        )
    for key in document:
        if key not in ("format", "version", "strategies"):
            raise ValueError(
                f"{at(key)}: the keys are format, version and strategies, not {key!r}."
            )
    if not isinstance(document.get("strategies"), dict):
        raise ValueError(f'{at("strategies")}: "strategies" must be an object of operator names.')
    entries = document["strategies"].items()
    return tuple(_entry(name, value, at("strategies", name)) for name, value in entries)


def _decode(data: bytes, label: str) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{label}, line {line}: this is not UTF-8 or UTF-16 text.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _keys(text: str) -> Iterator[tuple[tuple[str, ...], int]]:
    """The path and line of every key in valid JSON. The parser itself keeps no positions."""
    path: list[str] = []
    string, line, counted = "", 1, 0
    for token in _TOKEN.finditer(text):
        if token[0] in "{[":
            # Objects in one array get different paths.
            path.append(f"[{token.start()}]" if token[0] == "[" else "")
            if len(path) > 1 and path[-2].startswith("["):
                path[-2] = f"[{token.start()}]"
        elif token[0] in "}]":
            path.pop()
        elif token[0] == ":":
            path[-1] = json.loads(string)
            yield tuple(path), line
        else:
            string = token[0]
            line, counted = line + text.count("\n", counted, token.start()), token.start()


def _entry(name: Any, value: Any, origin: str) -> Named:
    if not isinstance(name, str):
        raise TypeError(f"{origin}: an operator's name is a string, not {name!r}.")
    if not isinstance(value, Mapping):
        return Named(name, _counts(name, value, origin), None, origin)
    if "in_strategy" not in value or value.keys() - {"in_strategy", "out_strategy"}:
        raise ValueError(
            f"{origin}: {name!r} needs in_strategy and may have out_strategy, but has {[*value]}."
        )
    out = None
    if "out_strategy" in value:
        out = () if value["out_strategy"] is None else _counts(name, value["out_strategy"], origin)
    return Named(name, _counts(name, value["in_strategy"], origin), out, origin)


def _counts(name: str, value: Any, origin: str) -> Counts:
    def integers(entry: Any) -> bool:
        return isinstance(entry, list | tuple) and all(
            isinstance(count, numbers.Integral) and not isinstance(count, bool) for count in entry
        )

    if not isinstance(value, list | tuple) or not all(map(integers, value)):
        raise ValueError(
            f"{origin}: the strategy of {name!r} must have one list of integers per tensor, such "
            f"as [[2, 1], [1, 4]], not {value!r}."
        )
    return tuple(tuple(map(int, entry)) for entry in value)


def write(path: str | os.PathLike[str], entries: list[Named]) -> None:
    """Save one operator to a line, so that the file is easy to edit and to diff."""
    lines = []
    for name, strategy, out_strategy, _ in entries:
        both = {"in_strategy": strategy, "out_strategy": out_strategy or None}
        value = json.dumps(strategy if out_strategy is None else both)
        lines.append(f"    {json.dumps(name, ensure_ascii=False)}: {value}")
    head = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "strategies": {{\n'
    write_atomically(path, (head + ",\n".join(lines) + "\n  }\n}\n").encode())
