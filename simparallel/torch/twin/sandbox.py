"""Keeps a process's changes to files in a folder of its own, where only it sees them."""

from __future__ import annotations

import builtins
import errno
import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from simparallel.host.landlock import forbid_writes_outside
from simparallel.torch.patching import wrap

_real = SimpleNamespace(**vars(os), builtin_open=open, rmtree=shutil.rmtree)
_SYSTEM = ("/dev/", "/proc/", "/sys/")


def _is_there(path: str) -> bool:
    return bool(_real.access(path, os.F_OK))


class Sandbox:
    """A changed file has its copy under `root`, at its own path. A removed one has a marker."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._copies, self._markers = os.path.join(root, "copies"), os.path.join(root, "removed")

    @property
    def is_used(self) -> bool:
        return bool(_real.listdir(self._copies))

    def _is_ours(self, path: Any) -> bool:
        if not isinstance(path, str | os.PathLike):
            return True
        return (os.path.abspath(path) + "/").startswith((self._root + "/", *_SYSTEM))

    def _copy_of(self, path: Any) -> str:
        return self._copies + os.path.abspath(path)

    def _marker(self, path: str) -> str:
        return os.path.join(self._markers, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _shows_through(self, path: Any) -> bool:
        path = folder = os.path.abspath(path)
        while folder != "/":
            if _is_there(self._marker(folder)):
                return False
            folder = os.path.dirname(folder)
        return _is_there(path)

    def to_read(self, path: Any) -> Any:
        if self._is_ours(path) or path == "":
            return path
        copy = self._copy_of(path)
        return path if not _is_there(copy) and self._shows_through(path) else copy

    def to_write(self, path: Any, *, keep: bool = False) -> Any:
        """With `keep`, the copy starts as the file is."""
        if self._is_ours(path):
            return path
        copy, source = self._copy_of(path), self.to_read(path)
        if _is_there(self.to_read(os.path.dirname(os.path.abspath(path)))):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keep and source != copy:
            (shutil.copytree if os.path.isdir(source) else shutil.copyfile)(source, copy)
        return copy

    def remove(self, path: Any, **_: Any) -> None:
        copy = path if self._is_ours(path) else self._copy_of(path)
        if not _is_there(self.to_read(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        if _is_there(copy):
            (_real.rmtree if os.path.isdir(copy) else _real.remove)(copy)
        if copy is not path:
            _real.builtin_open(self._marker(os.path.abspath(path)), "w").close()

    def entries(self, path: Any) -> list[Any]:
        """A folder's entries, with copies in place of their files."""
        found = {}
        if self._shows_through(path):
            found = {x.name: x for x in _real.scandir(path) if self._shows_through(x.path)}
        if _is_there(self._copy_of(path)) or not self._shows_through(path):
            for entry in _real.scandir(self._copy_of(path)):
                if not (entry.is_dir() and entry.name in found):
                    found[entry.name] = entry
        return list(found.values())

    def install(self) -> None:
        scratch = os.path.join(self._root, "temporary")
        for folder in (self._copies, self._markers, scratch):
            os.makedirs(folder, exist_ok=True)
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        forbid_writes_outside(self._root)  # compiled code and subprocesses pass by what follows
        self._redirect_opening()
        self._redirect_changes()
        self._redirect_listing()

    def _redirect(self, owner: Any, name: str, where: Callable[[Any], Any], at: int = 0) -> None:
        @wrap(owner, name)
        def _(old: Any, /, *args: Any, **kwargs: Any) -> Any:
            if len(args) > at and kwargs.get("dir_fd") is None:
                args = (*args[:at], where(args[at]), *args[at + 1 :])
            return old(*args, **kwargs)

    def _redirect_opening(self) -> None:
        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode) & set("wxa+"):
                file = self.to_write(file, keep=not set(mode) & set("wx"))
            else:
                file = self.to_read(file)
            return _real.builtin_open(file, mode, *args, **kwargs)

        def open_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None and flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
                path = self.to_write(path, keep=not flags & (os.O_TRUNC | os.O_EXCL))
            elif kwargs.get("dir_fd") is None:
                path = self.to_read(path)
            return _real.open(path, flags, *args, **kwargs)

        builtins.open = io.open = open_file  # type: ignore[assignment]
        os.open = open_descriptor  # type: ignore[assignment]
        for name in {"stat", "lstat", "statvfs", "access", "readlink", "listxattr"} & {*dir(os)}:
            self._redirect(os, name, self.to_read)
        self._redirect(os, "chdir", lambda x: x if self._shows_through(x) else self.to_read(x))
        self._redirect(torch.serialization, "_open_zipfile_writer", self.to_write)
        loaded = [x for name, x in sys.modules.items() if name.startswith("safetensors.")]
        for module in (safetensors, *loaded):
            if hasattr(module, "serialize_file") and hasattr(module, "safe_open"):
                self._redirect(module, "serialize_file", self.to_write, at=1)
                self._redirect(module, "safe_open", self.to_read)

    def _redirect_changes(self) -> None:
        for name in ("chmod", "utime", "truncate"):
            self._redirect(os, name, lambda path: self.to_write(path, keep=True))
        for name in ("symlink", "link"):
            self._redirect(os, name, self.to_write, at=1)
        self._redirect(os, "link", lambda path: self.to_write(path, keep=True))

        @wrap(os, "mkdir")
        def _(mkdir: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            """A rank may have made the real folder a moment ago, so that one is no obstacle."""
            mkdir(self.to_write(path), *args, **kwargs)

        def rename(source: Any, target: Any, **_: Any) -> None:
            _real.replace(self.to_write(source, keep=True), self.to_write(target))
            with suppress(FileNotFoundError):
                self.remove(source)

        def remove(path: Any, *, dir_fd: int | None = None) -> None:
            if dir_fd is None:
                self.remove(path)
            else:
                _real.remove(path, dir_fd=dir_fd)

        def remove_folder(path: Any, *, dir_fd: int | None = None) -> None:
            if dir_fd is None and not self._is_ours(path):
                self.remove(path)
            else:
                _real.rmdir(path, dir_fd=dir_fd)

        def remove_tree(path: Any, ignore_errors: bool = False, *_: Any, **__: Any) -> None:
            with suppress(FileNotFoundError) if ignore_errors else nullcontext():
                self.remove(path)

        os.rename = os.replace = rename  # type: ignore[assignment]
        os.remove = os.unlink = remove
        os.rmdir, shutil.rmtree = remove_folder, remove_tree  # type: ignore[assignment]

    def _redirect_listing(self) -> None:
        def scandir(path: Any = ".") -> Any:
            return _real.scandir(path) if self._is_ours(path) else _Listing(self.entries(path))

        def listdir(path: Any = ".") -> Any:
            if self._is_ours(path):
                return _real.listdir(path)
            return [entry.name for entry in self.entries(path)]

        os.scandir, os.listdir = scandir, listdir


class _Listing:
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close
