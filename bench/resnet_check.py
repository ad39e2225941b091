"""Check two steps of the whole ResNet-50 in float64, or compare it with another form."""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from typing import Any

import numpy as np

import simparallel as sp
from bench.measure import peak_bytes
from bench.problems import MOMENTUM, RATE, distance
from simparallel import nn
from simparallel.engine import Session
from simparallel.models import ResNet50

# Float64 rounding, amplified by fifty layers of batch normalisation, stays far below this.
ALLOWED = 1e-9


def _with_loss(model: ResNet50) -> Any:
    loss = nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    return lambda images, labels: loss(model(images), labels)


def distance_from_pytorch(model: ResNet50, images: Any, labels: Any, devices: int = 8) -> float:
    """The worst relative L2 error of the loss or a gradient. The model becomes float64."""
    import torch

    from bench.with_torch import resnet50_loss

    rng = np.random.default_rng(0)
    for parameter in model.get_parameters():
        # Noise, because a scale of 1 and a shift of 0 would hide a mix-up between them.
        noise = rng.uniform(-0.1, 0.1, parameter.shape) if parameter.ndim == 1 else 0
        parameter._take(sp.Tensor(parameter.asnumpy() + noise, sp.float64))
    run = sp.simulate(_with_loss(model), images, labels, devices=devices)
    found = {"loss": run.output.full()} | {name: x.full() for name, x in run.grads.items()}
    del run
    held = {p.name: torch.tensor(p.asnumpy(), requires_grad=True) for p in model.trainable_params()}
    hot = torch.eye(len(held["head.bias"]), dtype=torch.float64)[labels]
    loss = resnet50_loss(held | {"x": torch.tensor(images), "labels": hot})
    loss.backward()
    expected = {name: weight.grad.numpy() for name, weight in held.items()}
    return distance(found, expected | {"loss": loss.detach().numpy()})


def distance_from_explicit_graph(model: ResNet50, images: Any, labels: Any, ways: Any) -> float:
    """The worst relative L2 error of any variable after two steps. The model becomes float64."""
    written_out = importlib.import_module("tests.engine.explicit_resnet")
    for parameter in model.get_parameters():
        parameter._take(sp.Tensor(parameter.asnumpy(), sp.float64))
    session, batch = Session(int(np.prod(ways))), (images, labels.astype(np.int32))
    session.add_graph("init", written_out.initialiser(model))
    session.add_graph("train", written_out.trainer(model, images, RATE, MOMENTUM, ways))
    session.run_graph("init")
    for _ in range(2):
        session.run_graph("train", batch)
    found = {name: held.full() for name, held in session.variables.items()}
    del session
    optimizer = nn.Momentum(model.trainable_params(), RATE, MOMENTUM)
    options: dict[str, Any] = {"devices": int(np.prod(ways)), "optimizer": optimizer, "steps": 2}
    params = sp.simulate(_with_loss(model), *batch, **options).params
    names = [parameter.name for parameter in (*model.get_parameters(), *optimizer.moments)]
    return distance(found, {name: params[name].full() for name in names})


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.resnet_check", description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--ways", type=int, nargs=2, default=(8, 1), metavar=("BATCH", "CHANNELS"))
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--pytorch", action="store_true", help="compare the loss and gradients")
    other.add_argument("--explicit", action="store_true", help="compare with the explicit graph")
    arguments = parser.parse_args()
    sp.set_seed(0)
    rng, model = np.random.default_rng(0), ResNet50(ways=arguments.ways)
    devices, start = int(np.prod(arguments.ways)), time.perf_counter()
    images = rng.standard_normal((arguments.batch, 3, 224, 224), np.float32)
    labels = rng.integers(1001, size=arguments.batch)
    if arguments.pytorch:
        error = distance_from_pytorch(model, images.astype(float), labels, devices)
        passed, summary = error < ALLOWED, f"worst relative error against PyTorch {error:.1e}"
    elif arguments.explicit:
        error = distance_from_explicit_graph(model, images.astype(float), labels, arguments.ways)
        passed, summary = error < ALLOWED, f"worst relative error of the explicit graph {error:.1e}"
    else:
        optimizer = nn.Momentum(model.trainable_params(), RATE, MOMENTUM)
        options: dict[str, Any] = {"devices": devices, "optimizer": optimizer, "steps": 2}
        report = sp.check(_with_loss(model), images, labels, **options)
        passed, summary = bool(report), str(report).splitlines()[0]
    spent = f"{time.perf_counter() - start:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{summary}; {spent}, {peak_bytes() / 1e9:.1f} GB")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
