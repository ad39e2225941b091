"""Compare the alias with real MindSpore on a CPU: values, shapes, dtypes, gradients and steps.

Each case runs line by line and under jit. The status is 1 if one differs with no error, unless
mindspore_differences.txt gives the reason.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import fnmatch
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from simparallel.dtypes import FLOAT32, is_float
from simparallel.frontend.mindspore2 import mint
from simparallel.graph import Spec
from simparallel.operators import REGISTRY

TOOLS = Path(__file__).resolve().parent
Case = dict[str, Any]
# These are random, or have lines of their own, because MindSpore takes no sample of theirs.
NOT_SAMPLED = """
    AddN ApproximateEqual Concat Dropout DropoutDoMask DropoutGenMask Elu GatherD L2Normalize
    MaxPool MaxPoolWithArgmax OneHot SmoothL1Loss Softmax Stack UniformCandidateSampler UniformReal
    UnsortedSegmentMax UnsortedSegmentMin VirtualLoss
"""
# MindSpore's further outputs of these are buffers of its kernels.
ONE_OUTPUT = ("BatchNorm", "LayerNorm", "ReLUV2")
RELATIVE, ABSOLUTE = 2e-4, 2e-5
ALIAS = "from simparallel import compat; compat.install(); import runpy, sys; del sys.argv[0]; "
ALIAS += "runpy.run_path(sys.argv[0], run_name='__main__')"


def _named_arrays() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    shapes = {
        "x": (3, 4),
        "y": (3, 4),
        "w": (4, 2),
        "v": (4,),
        "t": (2, 3, 4),
        "image": (2, 2, 4, 4),
    }
    floats = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    floats |= {name: rng.uniform(0.1, 0.9, (3, 4)) for name in ("unit", "unit2")}
    mask = rng.random((3, 4)) < 0.5
    floats |= {"pos": rng.uniform(1.2, 3, (3, 4)), "ties": np.where(mask, floats["x"], floats["y"])}
    ints = {"n": rng.integers(-4, 9, (3, 4)), "d": rng.integers(1, 5, (3, 4))}
    ints |= {"labels": [2, 0, 3], "ignored": [1, -100, 3], "idx": [[0, 3], [2, 2], [1, 0]]}
    arrays = {name: np.float32(x) for name, x in floats.items()}
    return arrays | {name: np.int32(x) for name, x in ints.items()} | {"mask": mask}


def _case(made: str, call: str, arrays: dict[str, Any], **more: Any) -> Case:
    inputs = {name: [x.dtype.name, x.tolist()] for name, x in arrays.items()}
    return {"made": made, "call": call, "inputs": inputs, "written": [], "outputs": None} | more


def written_cases() -> Iterator[tuple[str, Case]]:
    lines = (TOOLS / "mindspore_cases.txt").read_text().splitlines()
    for name in mint.tabled.FUNCTIONS:
        if name not in ("mm", "bmm"):
            binary = REGISTRY[getattr(mint, name).primitive].arity == 2
            operands = ("n", "d") if name.startswith(("bitwise", "logical")) else ("unit", "pos")
            operands = ("pos",) if name == "acosh" else operands
            lines.append(f"mint.{name}({', '.join(operands[: 1 + binary])})")
    arrays = _named_arrays()
    for line in [x for x in lines if x and not x.startswith("#")]:
        made, bar, arguments = (part.strip() for part in line.partition("|"))
        call = (arguments and f"made({arguments})") if bar else line
        used = {x.id for x in ast.walk(ast.parse(call)) if isinstance(x, ast.Name)}
        yield line, _case(made if bar else "", call, {k: x for k, x in arrays.items() if k in used})


class _Draw(random.Random):
    def integer(self, low: int, high: int) -> int:
        return self.randint(low, high)

    def size(self) -> int:
        return self.choice([2, 4])


def _source(value: Any) -> str:
    return (
        f"ms.{value.name.replace('bool', 'bool_')}" if isinstance(value, np.dtype) else repr(value)
    )


def _array(rng: np.random.Generator, spec: Spec, domain: Any) -> Any:
    if spec.dtype.kind == "b":
        return np.asarray(rng.random(spec.shape) < 0.5)
    if not is_float(spec.dtype):
        return np.asarray(
            rng.integers(*np.ceil(domain or (1, 9)).astype(int), spec.shape), spec.dtype
        )
    return np.asarray(rng.uniform(*(domain or (-2, 2)), spec.shape), spec.dtype)


def sampled_cases() -> Iterator[tuple[str, Case]]:
    for name, kind in sorted(REGISTRY.items()):
        ndim = min(kind.ndims, key=lambda ndim: abs(ndim - 2))
        public = kind.public and name not in NOT_SAMPLED.split()
        if not (public and (sample := kind.sample(_Draw(name), (4,) * ndim))):
            continue
        op, rng = sample[0], np.random.default_rng(0)
        specs = [x if isinstance(x, Spec) else Spec(tuple(x), FLOAT32) for x in sample[1]]
        domains = [*op.domains(*specs), *[None] * len(specs)]
        arrays = {f"a{i}": _array(rng, *pair) for i, pair in enumerate(zip(specs, domains))}
        fields = [x for x in dataclasses.fields(op) if not x.kw_only and x.name not in op.arguments]
        given = [x.name for x in fields if getattr(op, x.name) != x.default]
        made = f"ops.{name}({', '.join(f'{x}={_source(getattr(op, x))}' for x in given)})"
        call = f"made({', '.join([*arrays, *[_source(getattr(op, x)) for x in op.arguments]])})"
        written = [f"a{index}" for index in op.writes]
        outputs = 1 if name in ONE_OUTPUT else None
        yield f"ops.{name}", _case(made, call, arrays, written=written, outputs=outputs)


def results_of(command: list[str], folder: Path, side: str, names: set[str]) -> dict[str, Any]:
    """Each case's outcomes. A process that dies is started again, after the case that killed it."""
    path = folder / f"{side}.jsonl"
    path.touch()
    worker = [*command, str(TOOLS / "mindspore_worker.py"), str(folder / "cases.json"), str(path)]
    while not names <= (found := dict(map(json.loads, path.read_text().splitlines()))).keys():
        size = path.stat().st_size
        done = subprocess.run(worker, cwd=folder, capture_output=True, text=True)
        if path.stat().st_size == size:
            raise SystemExit(f"{command[0]} evaluated no case:\n{done.stderr[-2000:]}")
    return found


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> str:
    if len(ours) != len(theirs):
        return f"{len(ours)} results, not {len(theirs)}"
    for place, (mine, real) in enumerate(zip(ours, theirs)):
        if mine[:2] != real[:2]:
            return f"result {place} is {mine[0]}{mine[1]}, not {real[0]}{real[1]}"
        close = np.isclose(mine[2], real[2], RELATIVE, ABSOLUTE, equal_nan=True)
        if not close.all():
            at = int(np.argmin(close))
            return f"result {place} has {mine[2][at]:.6g}, not {real[2][at]:.6g}"
    return ""


def reasons() -> list[tuple[str, str]]:
    lines = (TOOLS / "mindspore_differences.txt").read_text().splitlines()
    pairs = [line.rpartition(" || ") for line in lines if line and not line.startswith("#")]
    return [(pattern, reason) for pattern, _, reason in pairs]


def judge(name: str, ours: Any, theirs: Any) -> tuple[str, str]:
    if isinstance(theirs, str):
        return "MindSpore cannot run it", theirs
    if isinstance(ours, str):
        return "refused here", ours
    if not (found := difference(ours, theirs)):
        return "agree", ""
    reason = next((why for pattern, why in reasons() if fnmatch.fnmatchcase(name, pattern)), None)
    return ("differ for a listed reason", reason) if reason else ("DIFFER", found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with mindspore==2.10.0 and NumPy below 2")
    parser.add_argument("--results", type=Path, required=True, help="keeps MindSpore's results")
    parser.add_argument("--verbose", action="store_true", help="say what MindSpore cannot run")
    options = parser.parse_args()
    folder, cases = options.results.resolve(), dict([*sampled_cases(), *written_cases()])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.json").write_text(json.dumps(cases))
    (folder / "ours.jsonl").unlink(missing_ok=True)
    theirs = results_of([options.python], folder, "theirs", set(cases))
    ours = results_of([sys.executable, "-c", ALIAS], folder, "ours", set(cases))
    counts = Counter[str]()
    for name in cases:
        for task, real in theirs[name].items():
            label = f"{task}: {name}"
            verdict, detail = judge(label, ours[name].get(task, "The process died."), real)
            counts[verdict] += real != []
            if verdict in ("DIFFER", "refused here") or (options.verbose and detail):
                print(f"{verdict}: {label}: {' '.join(detail.split())}")
    print(f"{len(cases)} cases:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return int(counts["DIFFER"] > 0)


if __name__ == "__main__":
    sys.exit(main())
