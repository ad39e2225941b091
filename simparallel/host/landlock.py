"""Asks Linux to keep a process, and all that it starts, from changing files."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
# Landlock's rights to write to, remove and make each kind of file; to move one; to truncate one.
_CHANGES, _MOVE, _TRUNCATE = 0x1FF2, 1 << 13, 1 << 14


def forbid_writes_outside(root: str) -> None:
    """Devices stay writable. Where there is no Landlock, this does nothing."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, 0, 1)
    if version < 2:  # the kernel has none, or none that lets a file be renamed
        return
    rights = _CHANGES | _MOVE | (_TRUNCATE if version > 2 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0)
    for path in (root, "/dev"):
        folder = os.open(path, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, folder), 0)
        os.close(folder)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)
