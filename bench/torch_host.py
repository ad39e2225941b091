"""`simparallel run` beside torchrun with Gloo, on three DDP steps of a small GPT.

    python -m bench.torch_host [--repeats N]

Each time is that of the whole command. Memory is the peak of the proportional set sizes of all its
processes, which counts a shared page once. It is sampled in runs of its own.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

SCRIPT = [str(Path(__file__).with_name("torch_scripts") / "train.py"), "gpt"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def command(runner: str, ranks: int) -> list[str]:
    if runner == "torchrun":
        meeting = ["--master-addr=127.0.0.1", "--master-port=29871", f"--nproc-per-node={ranks}"]
        return [sys.executable, "-m", "torch.distributed.run", *meeting, *SCRIPT]
    options = ["--check", runner, "--ranks", str(ranks)]
    return [sys.executable, "-m", "simparallel", "run", *options, *SCRIPT]


def proportional_bytes(pid: int) -> int:
    """Of a process and all its descendants."""
    total = 0
    with suppress(OSError, IndexError):
        total += 1024 * int(
            Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
        )
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(
                proportional_bytes(int(x)) for x in (task / "children").read_text().split()
            )
    return total


def measure(runner: str, ranks: int, *, sample: bool = False) -> tuple[float, int, list[str]]:
    """The seconds, the peak bytes if they are sampled, and the losses."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        command(runner, ranks),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | LOOPBACK,
    ) as process:
        while sample and process.poll() is None:
            peak = max(peak, proportional_bytes(process.pid))
            time.sleep(0.05)
        output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{runner} on {ranks} ranks failed:\n{output}")
    return time.perf_counter() - start, peak, [x for x in output.splitlines() if " loss " in x]


def warm_test() -> float:
    import torch

    from simparallel.torch import run

    def seconds() -> float:
        start = time.perf_counter()
        run(lambda: torch.distributed.all_reduce(torch.ones(8)), ranks=4)
        return time.perf_counter() - start

    return statistics.median(seconds() for _ in range(21))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    cases = [("torchrun", 8), ("collectives", 8), ("twin", 8), ("collectives", 4), ("twin", 4)]
    runs = [{case: measure(*case) for case in cases} for _ in range(parser.parse_args().repeats)]
    if len({tuple(runs[0][case][2]) for case in cases[:3]}) > 1:
        raise RuntimeError("The losses differ from Gloo's.")
    for case in cases:
        seconds = statistics.median(run[case][0] for run in runs)
        memory = f"{measure(*case, sample=True)[1] / 1e9:.2f} GB" if case[1] == 8 else ""
        print(f"{case[0]:12} {case[1]:3} ranks {seconds:6.1f} s  {memory}", flush=True)
    for ranks in (64, 256):
        seconds, peak, _ = measure("collectives", ranks, sample=True)
        print(
            f"{'collectives':12} {ranks:3} ranks {seconds:6.1f} s  {peak / 1e9:.2f} GB", flush=True
        )
    print(f"A test on 4 ranks in a warm process: {warm_test():.3f} s")


if __name__ == "__main__":
    main()
