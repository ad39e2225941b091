"""An earlier commit of the package, unpacked so that today's benchmarks can run against it."""

from __future__ import annotations

import compileall
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def unpacked(commit: str, folder: Path) -> Path:
    """A folder from which `python -m bench.measure` and `python -m simparallel` use that commit."""
    archive = folder / "package.tar"
    command = ["git", "archive", "--output", str(archive), commit, "simparallel"]
    subprocess.run(command, cwd=ROOT, check=True)
    shutil.unpack_archive(archive, folder)
    shutil.copytree(ROOT / "bench", folder / "bench")
    return byte_compiled(folder)


def byte_compiled(root: Path) -> Path:
    """As pip leaves an installed package."""
    compileall.compile_dir(root / "simparallel", quiet=1)
    return root
