"""Finds out, before a MindSpore script runs, whether it needs a process for each rank."""

from __future__ import annotations

import ast
import builtins
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from simparallel import compat
from simparallel.errors import CollectiveError
from simparallel.frontend import context
from simparallel.ranks.forked import link, messages, packing
from simparallel.ranks.forked.host import Host
from simparallel.ranks.forked.script import Script

# The variables in which launchers tell a process its rank, and the number of ranks.
RANK_VARIABLES = ("RANK_ID", "MS_NODE_ID")
SIZE_VARIABLES = ("RANK_SIZE", "MS_WORKER_NUM")
_BY_RANK = """
    get_rank get_local_rank AllGather AllReduce AlltoAll AlltoAllV Broadcast NeighborExchange
    NeighborExchangeV2 ReduceScatter comm_func distributed
"""
_CHANGES = """
    os.chmod os.exec os.fork os.link os.posix_spawn os.remove os.rename os.rmdir os.symlink
    os.system os.truncate os.utime shutil.rmtree socket.connect subprocess.Popen
"""


def words_in(script: Script) -> set[str]:
    """The names and strings in a script, and in the modules beside it that it imports."""
    paths = [script.path()]
    for top in {name.partition(".")[0] for name in script.imports()}:
        paths += Path(script.folder).glob(f"{top}.py")
        paths += Path(script.folder, top).rglob("*.py")
    return {word for path in paths for word in _words(path)}


def _words(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # running it will say so
        for node in ast.walk(ast.parse(path.read_bytes())):
            for field in ("id", "attr", "name", "module", "arg", "value"):
                if isinstance(word := getattr(node, field, None), str):
                    yield from [word] if field == "value" else word.split(".")


def tells_ranks_apart(words: set[str]) -> bool:
    return not words.isdisjoint([*_BY_RANK.split(), *RANK_VARIABLES, "DEVICE_ID"])


def device_num(script: Script, release: str, limit: float) -> int:
    """The first `device_num` that a script sets, or 1. It runs unseen, and changes no file."""
    with tempfile.TemporaryDirectory() as folder, suppress(CollectiveError):
        host = Host(1, limit=limit, muted=[0])
        return int(host.run(lambda _: _scout(script, release, folder))[0] or 1)
    return 1


def _scout(script: Script, release: str, folder: str) -> None:
    configure = context.set_auto_parallel_context

    def noting(**options: Any) -> None:
        configure(**options)
        if options.get("device_num", 1) > 1:
            _leave(options["device_num"])

    os.environ.update(dict.fromkeys(RANK_VARIABLES, "0") | dict.fromkeys(SIZE_VARIABLES, "1"))
    compat.install(release)
    _keep_files(folder)
    context.set_auto_parallel_context = noting
    script.run()


def _leave(count: int) -> NoReturn:
    assert link.current
    link.current.leave(messages.Returned(packing.pack(count)))


def _keep_files(folder: str) -> None:
    """What `open` writes goes to copies in `folder`. At any other change this process ends."""
    copies, real_open, changes = dict[str, str](), open, _CHANGES.split()

    def is_spare(path: Any) -> bool:
        text = str(path)
        return isinstance(path, int) or text.startswith((folder, "/dev/")) or "__pycache__" in text

    def open_copy(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not is_spare(file):
            path = os.path.abspath(file)
            if path not in copies and set(mode) & set("wxa+"):
                copy = os.path.join(folder, str(len(copies)))
                if "w" not in mode and os.path.exists(path):
                    shutil.copyfile(path, copy)
                copies[path] = copy
            file = copies.get(path, file)
        return real_open(file, mode, *args, **kwargs)

    def before(event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in changes) and not (args and is_spare(args[0])):
            _leave(1)

    builtins.open = io.open = open_copy  # type: ignore[assignment]
    os.mkdir = lambda *_, **__: None
    sys.addaudithook(before)
