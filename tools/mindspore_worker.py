"""Evaluates cases with whatever `mindspore` is: the real one, or the alias.

    python mindspore_worker.py CASES.json RESULTS.jsonl

It goes on after the last case in RESULTS. A case's first line stands if the process dies in it.
"""

from __future__ import annotations

import importlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

HEAD = """\
import numpy as np
import mindspore as ms
from mindspore import Tensor, mint, nn, ops
import mindspore.mint.nn.functional as F
"""
STEPS = 3


def wave(shape: tuple[int, ...], phase: float) -> Any:
    return ms.Tensor(np.cos(np.arange(int(np.prod(shape))) + phase).reshape(shape), ms.float32)


def leaves(item: Any) -> list[Any]:
    if isinstance(item, tuple | list):
        return [leaf for part in item for leaf in leaves(part)]
    return [] if item is None else [item]


def plain(item: Any) -> list[Any]:
    arrays = [x.asnumpy() if isinstance(x, ms.Tensor) else np.asarray(x) for x in leaves(item)]
    return [[x.dtype.name, list(x.shape), x.astype(float).ravel().tolist()] for x in arrays]


def module_of(case: dict[str, Any], folder: str, number: int) -> Any:
    """In a file, because MindSpore's jit reads a function's source."""
    Path(folder, f"case_{number}.py").write_text(
        f"{HEAD}made = {case['made'] or None}\n"
        f"def function({', '.join(case['inputs'])}):\n    return {case['call']}\n"
    )
    importlib.invalidate_caches()
    return importlib.import_module(f"case_{number}")


def inputs_of(case: dict[str, Any]) -> list[Any]:
    tensors = {name: ms.Tensor(np.array(x, dtype)) for name, (dtype, x) in case["inputs"].items()}
    return [ms.Parameter(x, name) if name in case["written"] else x for name, x in tensors.items()]


def weights_of(module: Any) -> list[Any]:
    """A layer's parameters, set to values that both sides share."""
    if not isinstance(module.made, ms.nn.Cell):
        return []
    for parameter in module.made.set_train().trainable_params():
        parameter.set_data(wave(parameter.shape, len(parameter.shape)))
    return list(module.made.get_parameters())


def values(module: Any, case: dict[str, Any], wrap: Callable[[Any], Any]) -> list[Any]:
    inputs, weights = inputs_of(case), weights_of(module)
    found = wrap(module.function)(*inputs)
    if case["written"]:
        found = [x for x in inputs if isinstance(x, ms.Parameter)]
    return plain([leaves(found)[: case["outputs"]], [x for x in weights if not x.requires_grad]])


def gradients(module: Any, case: dict[str, Any]) -> list[Any]:
    inputs, weights = inputs_of(case), [x for x in weights_of(module) if x.requires_grad]
    floats = tuple([place for place, x in enumerate(inputs) if x.dtype == ms.float32])
    if case["written"] or not (floats or weights):
        return []

    def loss(*args: Any) -> Any:
        outputs = [x for x in leaves(module.function(*args)) if isinstance(x, ms.Tensor)]
        first = next((x for x in outputs if x.dtype == ms.float32), None)
        return wave((), 0) if first is None else first * wave(first.shape, 0.5)

    return plain(ms.grad(loss, floats or None, weights or None)(*inputs))


def steps(source: str, wrap: Callable[[Any], Any], folder: str, number: int) -> list[Any]:
    shapes = {"weight": (2, 16), "gamma": (3,)}
    listed = ", ".join(
        f"ms.Parameter(ms.ops.ones({x}, ms.float32), {n!r})" for n, x in shapes.items()
    )
    case = {"made": f"(lambda p: {source})([{listed}])", "inputs": ["g"], "call": "made(g)"}
    module = module_of(case, folder, number)
    step = wrap(module.function)
    for count in range(STEPS):
        step(tuple([wave(x.shape, count) for x in module.made.parameters]))
    return plain(list(module.made.parameters))


def evaluate(case: dict[str, Any], folder: str, number: int) -> dict[str, Any]:
    tasks: dict[str, Callable[[], Any]] = {
        "eager": lambda: values(module_of(case, folder, 3 * number), case, lambda f: f),
        "gradient": lambda: gradients(module_of(case, folder, 3 * number + 1), case),
        "jit": lambda: values(module_of(case, folder, 3 * number + 2), case, ms.jit),
    }
    if not case["call"]:
        tasks = {
            "eager": lambda: steps(case["made"], lambda f: f, folder, 3 * number),
            "jit": lambda: steps(case["made"], ms.jit, folder, 3 * number + 1),
        }
    found = {}
    for name, task in tasks.items():
        try:
            found[name] = task()
        except Exception as error:
            found[name] = f"{type(error).__name__}: {str(error).strip()[:160]}"
    return found


def main(cases_path: str, results_path: str) -> None:
    results = Path(results_path)
    done = {json.loads(line)[0] for line in results.read_text().splitlines()}
    ms.set_context(pynative_synchronize=True)
    with tempfile.TemporaryDirectory() as folder, results.open("a", buffering=1) as file:
        sys.path.insert(0, folder)
        for number, (name, case) in enumerate(json.loads(Path(cases_path).read_text()).items()):
            if name not in done:
                print(json.dumps([name, {"eager": "The process died."}]), file=file)
                print(json.dumps([name, evaluate(case, folder, number)]), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
