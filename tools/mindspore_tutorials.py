"""Run the distributed tutorials of MindSpore's manual, unmodified, on generated data.

They are in the repository mindspore-ai/docs, on the branch r2.6.0, under docs/sample_code.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FOLDERS = """
    comm_subgraph dataset_slice distributed_comm_fusion distributed_data_parallel
    distributed_gradient_accumulation distributed_operator_parallel distributed_optimizer_parallel
    distributed_pipeline_parallel fault_recover high_dimension_tensor_parallel host_device
    manual_parallel multiple_copy multiple_mix parallel_support_dynamic_shape recompute sapp
    shard_function_parallel sharding_propagation startup_method
"""
# Every launcher starts 8 ranks. This folder has none.
UNLAUNCHED = "recompute"
RANKS, BATCH = 8, 32


def write_mnist(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    arrays = {
        "train-images-idx3-ubyte": rng.integers(256, size=(rows, 28, 28)),
        "train-labels-idx1-ubyte": rng.integers(10, size=rows),
    }
    folder.mkdir(parents=True)
    for name, array in arrays.items():
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (folder / name).write_bytes(header + array.astype(np.uint8).tobytes())


def run(script: Path, rows: int) -> tuple[bool, str]:
    """Whether a script was checked, and its last word. Its launcher gives tests to pytest."""
    ranks = 1 if script.parent.name == UNLAUNCHED else RANKS
    if "\ndef test_" in script.read_text():
        command = ["pytest", "-q", "--tb=line", "-p", "no:cacheprovider", "--simparallel"]
        command.append(f"--simparallel-ranks={ranks}")
    else:
        command = ["simparallel", "run", "--ranks", str(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        write_mnist(data := Path(folder, "MNIST_Data", "train"), rows)
        done = subprocess.run(
            [sys.executable, "-m", *command, str(script)],
            cwd=folder,
            env=os.environ | {"DATA_PATH": str(data)},
            capture_output=True,
            text=True,
        )
    verdicts = [x for x in done.stdout.splitlines() if x.startswith("simparallel: ")]
    checked = done.returncode == 0 and any(" checked" in x for x in verdicts)
    last = verdicts[-1] if checked else " ".join((done.stderr or done.stdout).splitlines()[-4:])
    return checked, last


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="the folder docs/sample_code")
    parser.add_argument("folders", nargs="*", default=FOLDERS.split())
    parser.add_argument("--rows", type=int, default=BATCH, help="of the generated MNIST")
    options = parser.parse_intermixed_args()
    root = options.samples.resolve()
    scripts = [path for name in options.folders for path in sorted((root / name).glob("*.py"))]
    passed = 0
    for script in scripts:
        start = time.monotonic()
        checked, last = run(script, options.rows)
        passed += checked
        print(f"{script.relative_to(root)} ({time.monotonic() - start:.0f} s): {last}", flush=True)
    print(f"{passed} of {len(scripts)} scripts ran and were checked.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
