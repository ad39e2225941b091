"""Runs scripts through the command line, in this process, so that torch is imported once."""

import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from simparallel.cli import main

SCRIPTS = Path(__file__).with_name("scripts")


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def losses(self):
        return [float(line.split()[-1]) for line in self.out.splitlines() if " loss " in line]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """A word that names a file of scripts/ stands for it. The folder starts empty."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status = main([str(SCRIPTS / x) if (SCRIPTS / x).is_file() else x for x in words])
        return Ran(status, *capsys.readouterr())

    return call


@pytest.fixture
def write(tmp_path):
    def save(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    return save
