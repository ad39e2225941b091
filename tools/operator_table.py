"""Write docs/operators.md from the operators' definitions and MindSpore's rulebook."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from simparallel import Unsupported
from simparallel.dtypes import FLOAT32, is_float
from simparallel.graph import Blocks, Graph, Node, Spec, Value, Window
from simparallel.operators import REGISTRY, Operator
from simparallel.planner.rulebook import entries
from simparallel.planner.rulebook.books import MINDSPORE

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
T = TypeVar("T")

INTRODUCTION = """\
# Operators

`python tools/operator_table.py` writes this page from the definitions; do not edit it. `ops` offers
these {count} operators under MindSpore's names. [Custom operators](custom-operators.md) adds yours.

Each row shows the sharding rule of one example, with its attributes where they matter. A letter is
a dimension, as in `einsum`, and `1` is a dimension of size 1. A strategy may split any letter of
the inputs, with these consequences:

| Mark | Splitting it |
|---|---|
| none | needs no communication |
| sum, max, min, prod | leaves each rank a partial result, which is then reduced |
| coupled | needs communication midway, so the operator is expanded into simpler ones |
| halo | makes each rank fetch the neighbouring part that its results read |
| blocks | keeps whole blocks together, so the split must divide their number |
| whole | is refused |

An operator marked "follows" takes its neighbours' layouts. "Refusals" lists the ids, as in
`StrategyError.rule`, of what `rules="mindspore"` refuses beyond the general rules; `rules="any"`
lifts them. "Hazards" lists the kinds, as in `Hazard.kind`, of places where MindSpore's own sharded
numbers would depart from the unsharded ones; see [MindSpore](mindspore.md#hazards).
"""
# Each section's modules in `simparallel.operators`. A capitalised name is one operator, which
# stands there whatever its module.
FAMILIES = {
    "Arithmetic": "arithmetic division BiasAdd Maximum Minimum",
    "Elementary and special functions": "functions Exp Log Rsqrt Sqrt",
    "Comparison and selection": "logic masking",
    "Activations": "activations channel",
    "Matrix products": "matmul contraction",
    "Language models": "attention language",
    "Convolution, pooling and resizing": "conv conv_transpose pool resize",
    "Normalisation": "batch_norm layer_norm softmax",
    "Reductions and scans": "reduce extrema scan",
    "Losses": "loss criteria VirtualLoss",
    "Making and reshaping": "shape rearrange OneHot OnesLike Range ZerosLike",
    "Slicing and joining": "slicing joining",
    "Indexing and ordering": "gather scatter order",
    "Random numbers": "random candidates",
    "Writing parameters": "state",
}
# Attributes and input shapes, where an operator's simplest sample would hide its rule.
EXAMPLES: dict[str, tuple[dict[str, Any], list[tuple[int, ...]]]] = {
    "AddN": ({}, [(4, 6)] * 3),
    "ApplyMomentum": ({}, [(4, 6), (4, 6), (), (4, 6), ()]),
    "BroadcastTo": ({"shape": (2, 4, 6)}, [(4, 6)]),
    "Concat": ({"axis": 0}, [(4, 6), (2, 6)]),
    "Flatten": ({}, [(4, 6, 2)]),
    "Pad": ({"paddings": ((0, 0), (1, 1))}, [(4, 6)]),
    "Reshape": ({"shape": (4, 12)}, [(4, 6, 2)]),
    "ReverseV2": ({"axis": (1,)}, [(4, 6)]),
    "Slice": ({"begin": (0, 2), "size": (4, 2)}, [(4, 6)]),
    "Squeeze": ({"axis": 1}, [(4, 1, 6)]),
    "Stack": ({"axis": 0}, [(4, 6)] * 2),
    "StridedSlice": ({"begin": (0, 2), "end": (4, 6), "strides": (1, 2)}, [(4, 6)]),
    "TensorDot": ({"axes": 1}, [(4, 6), (6, 2)]),
    "Tile": ({"multiples": (1, 2)}, [(4, 6)]),
    "Transpose": ({"input_perm": (1, 0)}, [(4, 6)]),
    **{f"Reduce{name}": ({"axis": 1}, [(4, 6)]) for name in ("Max", "Mean", "Min", "Prod", "Sum")},
}


class _Simplest:
    """A Draw that always takes the simplest choice."""

    def integer(self, low: int, high: int) -> int:
        return low

    def choice(self, options: Sequence[T]) -> T:
        return options[0]

    def size(self) -> int:
        return 4


def _example(kind: type[Operator]) -> Node | None:
    """The operator applied to its example, or to its simplest sample of about 2 dimensions."""
    if kind.__name__ in EXAMPLES:
        attributes, shapes = EXAMPLES[kind.__name__]
        with Graph() as graph:
            return graph.add(kind(**attributes), tuple([Value(x, FLOAT32) for x in shapes]))
    for ndim in sorted(kind.ndims, key=lambda ndim: (abs(ndim - 2), -ndim)):
        if sample := kind.sample(_Simplest(), (4,) * ndim):
            op, inputs = sample
            specs = [x if isinstance(x, Spec) else Spec(tuple(x), FLOAT32) for x in inputs]
            with Graph() as graph:
                return graph.add(op, tuple([Value(*spec) for spec in specs]))
    return None


def _signature(kind: type[Operator]) -> str:
    def shown(field: dataclasses.Field[Any]) -> str:
        if field.default is dataclasses.MISSING:
            return field.name
        default = field.default
        return f"{field.name}={default if isinstance(default, np.dtype) else repr(default)}"

    # A keyword-only field is set by a layer, and is not one of MindSpore's arguments.
    fields = [x for x in dataclasses.fields(kind) if x.init and not x.kw_only]
    fields = [x for x in fields if x.name not in kind.arguments]
    at_call = f", then `{', '.join(kind.arguments)}` at the call" if kind.arguments else ""
    return f"`{kind.__name__}({', '.join(map(shown, fields))})`{at_call}"


def _rule(kind: type[Operator], node: Node | None) -> str:
    parts = []
    if node:
        rule = node.rule
        marks = {
            rule.reduction: [d for d in rule.reduced if d in rule.factors and d not in rule.whole],
            "coupled": rule.coupled,
            "halo": [d for d, tie in rule.tied.items() if isinstance(tie, Window)],
            "blocks": [d for d, tie in rule.tied.items() if isinstance(tie, Blocks)],
            "whole": [d for d in rule.whole if d in rule.text],
        }
        attributes, _ = EXAMPLES.get(kind.__name__, ({}, []))
        given = ", ".join(f"{name}={value}" for name, value in attributes.items())
        parts = [f"`{rule.text}` for `{given}`" if given else f"`{rule.text}`"]
        parts += [f"{mark} `{''.join(dims)}`" for mark, dims in marks.items() if dims]
    if kind.follows:
        parts.append("follows")
    return "; ".join(parts)


def _gradient(node: Node | None) -> str:
    if node is None:
        return ""
    first = next((x for x in node.outputs if is_float(x.dtype)), None)
    if first is None or not any(is_float(x.dtype) for x in node.inputs):
        return ""
    upstream = [Value(x.shape, x.dtype) if x is first else None for x in node.outputs]
    try:
        with Graph():
            found = node.op.gradient(*node.inputs, *node.outputs, *upstream)
    except Unsupported:
        return "unsupported"
    return "yes" if any(found if isinstance(found, tuple | list) else [found]) else "zero"


def _ids(function: Any, made: str, seen: set[Any]) -> Iterator[str]:
    """The ids of each Refusal or Hazard that a function of the rulebook, or one it calls, makes."""
    function = getattr(function, "func", function)
    if (
        not inspect.isfunction(function)
        or function in seen
        or ".rulebook" not in function.__module__
    ):
        return
    seen.add(function)
    source = inspect.getsource(function)
    yield from re.findall(rf'{made}\(\s*"([^"]+)"', source)
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    for other in [*map(function.__globals__.get, re.findall(r"(\w+)\(", source)), *captured]:
        yield from _ids(other, made, seen)


def _listed(made: str, *functions: Any) -> str:
    found = [name for function in functions for name in _ids(function, made, set())]
    return ", ".join(dict.fromkeys(found))


def _row(kind: type[Operator]) -> str:
    node, entry = _example(kind), MINDSPORE.entries.get(kind.__name__, MINDSPORE.default_entry)
    limits = [entry.limits, entry.late]
    if entry.limits is entries.no_midway_communication and not re.search(
        "coupled|halo", _rule(kind, node)
    ):
        limits = limits[1:]
    # A dataclass without a docstring is given its signature as one.
    doc = "" if (kind.__doc__ or "").startswith(f"{kind.__name__}(") else kind.__doc__ or ""
    cells = (
        _signature(kind),
        " ".join(doc.split()),
        _rule(kind, node),
        _gradient(node),
        _listed("Refusal", *limits),
        _listed("Hazard", entry.hazards),
    )
    escaped = [re.sub(r"`[^`]*`|[*]", lambda m: m[0] if m[0] != "*" else r"\*", x) for x in cells]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in escaped) + " |"


def page() -> str:
    kinds = [x for x in REGISTRY.values() if x.public and x.__module__.startswith("simparallel.")]
    kinds.sort(key=lambda kind: kind.__name__.lower())
    family_of = {word: title for title, words in FAMILIES.items() for word in words.split()}
    sections: dict[str, list[type[Operator]]] = {title: [] for title in FAMILIES}
    for kind in kinds:
        module = kind.__module__.rpartition(".")[2]
        sections[family_of.get(kind.__name__) or family_of[module]].append(kind)
    lines = [INTRODUCTION.format(count=len(kinds))]
    for title, members in sections.items():
        lines += [f"## {title}", ""]
        lines += ["| Operator | Meaning | Rule | Gradient | Refusals | Hazards |", "|---" * 6 + "|"]
        lines += [*map(_row, members), ""]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is not current")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != page():
        print(f"{PAGE.name} is not current. Run: python tools/operator_table.py", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
