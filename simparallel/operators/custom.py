"""Operators that users define from the text of a rule and NumPy functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from simparallel.dtypes import INT32, DType, is_float, promote, widened
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import REGISTRY, Domain, Draw, Operator, Sample, Site
from simparallel.operators.shape import filled

Function = Callable[..., Any]

_OPERANDS = r"(\.\.\.)?[A-Za-z1]*(,(\.\.\.)?[A-Za-z1]*)*"
_IDENTITIES = {"sum": 0, "prod": 1, "max": -np.inf, "min": np.inf}
# The inputs are disturbed this many times, by this much, to see how large a function's terms are.
_PROBES, _NUDGE = 3, 1e-7
# An element is lent the scale of larger ones up to this many times 1, or the smallest scale.
_SPREAD = 100

_kernels_run: ContextVar[bool] = ContextVar("kernels_run", default=True)


@contextmanager
def without_kernels() -> Iterator[None]:
    """Inside, an operator that is called runs its function: a kernel cannot vouch for itself."""
    token = _kernels_run.set(False)
    try:
        yield
    finally:
        _kernels_run.reset(token)


@dataclass(frozen=True)
class Definition:
    """What `define_operator` was given. Each operand is its letters, which may begin with "..."."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reduction: str
    reduced: str
    whole: str
    sizes: Mapping[str, int]
    domains: Sequence[Any]
    positional: bool
    function: Function
    kernel: Function | None
    gradient: Function | None


def operands(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs and the outputs of a rule's text."""
    if not isinstance(text, str):
        raise TypeError(f"rule must be a string such as 'mk,kn->mn', not {text!r}.")
    if not re.fullmatch(f"{_OPERANDS}->{_OPERANDS}", text := text.replace(" ", "")):
        raise ValueError(f"The rule {text!r} is not of the form '...k,kn->...n'.")
    inputs, outputs = text.split("->")
    return tuple(inputs.split(",")), tuple(outputs.split(","))


def register(defined: Definition) -> type[Operator]:
    """Make and enrol the operator. It replaces an earlier one that a user gave the same name."""
    _validate(defined)
    first = defined.inputs[0]
    least = len(first.lstrip("."))
    members: dict[str, Any] = {
        "defined": defined,
        "__module__": "<user>",
        "__doc__": defined.function.__doc__,
    }
    members["ndims"] = range(least, least + (3 if first.startswith(".") else 1))
    members["backward"] = type(f"_{defined.name}Grad", (_Backward,), members)
    members["backward"].__name__ = f"{defined.name}Grad"
    return type(defined.name, (_Forward,), members)


def _validate(defined: Definition) -> None:
    name, inputs, outputs = defined.name, defined.inputs, defined.outputs
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name)):
        raise ValueError(
            f"An operator's name must be an identifier such as 'RMSNorm', not {name!r}."
        )
    if name in REGISTRY and not issubclass(REGISTRY[name], _Forward):
        raise ValueError(f"{name} is one of simparallel's own operators. Choose another name.")
    for role in ("function", "kernel", "gradient"):
        given = getattr(defined, role)
        if not (callable(given) or (given is None and role != "function")):
            raise TypeError(f"{name}'s {role} must be callable, not {given!r}.")
    known, kept = set("".join(inputs)) - {"1"}, set(defined.whole)
    for letter in set("".join(outputs)) - known - {"1", *defined.sizes}:
        raise ValueError(f"No input of {name} has {_show(letter)}, so sizes= must give its size.")
    for letter in {*defined.reduced, *kept, *defined.sizes} - {*"".join(inputs + outputs)}:
        raise ValueError(f"{name}'s rule has no {_show(letter)}.")
    for index, out in enumerate(outputs):
        for letter in sorted(known - {*out, *defined.reduced, *kept}):
            raise ValueError(
                f"Output {index} of {name} lacks {_show(letter)}. Name it in sum=, max=, min=, "
                "prod= or whole=."
            )
    for dims in inputs + outputs:
        for letter in {d for d in dims if d.isalpha() and dims.count(d) > 1} - kept:
            raise ValueError(f"{_show(letter)} occurs twice in {dims!r}, so it must be in whole=.")
    if len(defined.domains) > len(inputs):
        raise ValueError(f"{name} has {len(inputs)} inputs, but {len(defined.domains)} domains.")
    for domain in defined.domains:
        bounds = isinstance(domain, tuple) and len(domain) == 2 and domain[0] < domain[1]
        integers = isinstance(domain, range) and domain.step == 1 and len(domain) > 0
        if not (
            domain is None
            or bounds
            or integers
            or (isinstance(domain, str) and domain in known - {"."})
        ):
            raise ValueError(
                f"A domain is None, (low, high), a range or an input's letter, not {domain!r}."
            )


def _show(letter: str) -> str:
    return "'...'" if letter == "." else f"dimension {letter!r}"


class _Custom(Operator):
    """Each rank applies the user's function to its own shards. A wrong rule is then a Mismatch."""

    custom = True
    defined: ClassVar[Definition]
    # compute(arrays, offsets, local=) gives the outputs, of one rank if `local`.
    compute: ClassVar[Any]
    positional = True
    roundings = 32

    def leading(self, inputs: Sequence[Any]) -> str:
        """The letters for which "..." stands."""
        for dims, x in zip(self.defined.inputs, inputs):
            if dims.startswith("."):
                return letters(max(0, len(x.shape) + 3 - len(dims)), 2)
        return ""

    def relate(
        self, inputs: Sequence[Value], text: str, reduction: str, reduced: str, whole: str
    ) -> Rule:
        # What is kept whole may be summed inside the function, so it counts as terms.
        marks = {reduction: reduced + whole if reduction == "sum" else reduced, "whole": whole}
        lead = self.leading(inputs)
        named: dict[str, Any] = {key: re.sub(r"\.+", lead, marked) for key, marked in marks.items()}
        return Rule(text.replace("...", lead), sizes=self.defined.sizes, **named)

    def call(
        self, function: Function, arrays: Sequence[Array], offsets: Sequence[Shape], count: int
    ) -> list[Any]:
        keywords = (
            {"offsets": tuple(offsets[: len(self.defined.inputs)])}
            if self.defined.positional
            else {}
        )
        views = [x.view() for x in arrays]
        for view in views:
            view.flags.writeable = False
        found = function(*views, **keywords)
        results = list(found) if isinstance(found, tuple | list) else [found]
        if len(results) != count:
            raise ValueError(
                f"{type(self).__name__} returned {len(results)} arrays, where its rule needs "
                f"{count}."
            )
        return results

    def reference(self, *inputs: Array) -> list[Array]:
        return self.compute(inputs, [(0,) * x.ndim for x in inputs], local=False)

    def fill(
        self, inputs: Sequence[Array], outputs: Sequence[Array], at: Site, empty: float
    ) -> None:
        if not all(x.size for x in inputs):
            for out in outputs:
                out.fill(empty)
            return
        with np.errstate(all="ignore"):
            offsets = [at.offset(i) for i in range(len(inputs))]
            found = self.compute(inputs, offsets, local=True)
            for index, (out, result) in enumerate(zip(outputs, found)):
                if np.shape(result) != out.shape:
                    raise ValueError(
                        f"Output {index} of {type(self).__name__} has shape {np.shape(result)} for "
                        f"shards of {[x.shape for x in inputs]}, where its rule needs {out.shape}."
                    )
                out[...] = result

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
        """Terms that cancel are unknown, but they show in how far a nudge moves the result."""
        rng, sizes = np.random.default_rng(0), [_finite_size(out) for out in outputs]
        for _ in range(_PROBES):
            nudged = [
                np.asarray(x * rng.normal(1, _NUDGE, x.shape)) if x.dtype.kind == "f" else x
                for x in inputs
            ]
            moves = [
                _finite_size((new - old) / _NUDGE)
                for new, old in zip(self.reference(*nudged), outputs)
            ]
            sizes = list(map(np.maximum, sizes, moves))
        return [np.asarray(np.maximum(size, _shared(size))) for size in sizes]


def _finite_size(array: Array) -> Array:
    return np.where(np.isfinite(array), np.abs(array), 0)


def _shared(sizes: Array) -> float:
    """The scale that every element gets, for cancellation that no nudge shows, as in 1 + tanh(x).

    It is bounded, or one masked score of -1e30 would excuse any error in all the others.
    """
    largest = float(np.max(sizes, initial=0))
    smallest = float(np.min(sizes, where=sizes > 0, initial=largest))
    return min(largest, _SPREAD * max(1.0, smallest))


def _wide(arrays: Sequence[Array]) -> list[Array]:
    return [x.astype(widened(x.dtype), copy=False) for x in arrays]


class _Forward(_Custom):
    backward: ClassVar[type[_Backward]]

    def rule(self, *inputs: Value) -> Rule:
        defined = self.defined
        made = [d for d in defined.sizes if d not in "".join(defined.inputs)]
        text = f"{','.join(defined.inputs)}->{','.join(defined.outputs)}"
        return self.relate(
            inputs, text, defined.reduction, defined.reduced, defined.whole + "".join(made)
        )

    def dtypes(self, *inputs: Value) -> DType:
        if not is_float(dtype := promote(*[x.dtype for x in inputs])):
            raise TypeError("at least one input must hold floats")
        return dtype

    def compute(
        self, arrays: Sequence[Array], offsets: Sequence[Shape], *, local: bool
    ) -> list[Array]:
        defined = self.defined
        if local and defined.kernel and _kernels_run.get():
            return self.call(defined.kernel, arrays, offsets, len(defined.outputs))
        return self.call(defined.function, _wide(arrays), offsets, len(defined.outputs))

    def kernel(self, *operands: Any) -> None:
        count = len(self.defined.inputs)
        self.fill(
            operands[:count], operands[count:-1], operands[-1], _IDENTITIES[self.defined.reduction]
        )

    def gradient(self, *values: Any) -> Any:
        if self.defined.gradient is None:
            return super().gradient(*values)
        count = len(self.defined.outputs)
        inputs, outputs = values[: -2 * count], values[-2 * count : -count]
        upstream = [dout or filled(out, 0) for out, dout in zip(outputs, values[-count:])]
        found = self.backward()(*inputs, *outputs, *upstream)
        gradients = iter(found if isinstance(found, tuple) else [found])
        return [next(gradients) if is_float(x.dtype) else None for x in inputs]

    def domains(self, *inputs: Value) -> Sequence[Domain | None]:
        rule = self.rule(*inputs)
        rule.bind(inputs)
        given = [range(rule.sizes[x]) if isinstance(x, str) else x for x in self.defined.domains]
        return [
            Domain(x.start, x.stop) if isinstance(x, range) else x and Domain(*x) for x in given
        ]

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        defined, op = cls.defined, cls()
        lead = letters(len(shape) - cls.ndims.start, 2)
        inputs = [dims.replace("...", lead) for dims in defined.inputs]
        sizes = {**dict(zip(inputs[0], shape)), **defined.sizes, "1": 1}
        for letter in "".join(inputs):
            sizes[letter] = sizes.get(letter) or draw.size()
        shapes = [tuple([sizes[letter] for letter in dims]) for dims in inputs]
        whole_numbers = [i for i, x in enumerate(defined.domains) if isinstance(x, range | str)]
        return op, [Spec(s, INT32) if i in whole_numbers else s for i, s in enumerate(shapes)]


class _Backward(_Custom):
    """(*inputs, *outputs, *upstream) to the float inputs' gradients. Its rule is derived.

    A gradient is a sum over each dimension that its input lacks. Nothing is known of how the
    gradient of a maximum or a product splits, so those dimensions are gathered.
    """

    public = False

    def rule(self, *values: Value) -> Rule:
        defined = self.defined
        taken = defined.inputs + defined.outputs * 2
        given = [dims for dims, x in zip(defined.inputs, values) if is_float(x.dtype)]
        named = [d for d in dict.fromkeys("".join(taken)) if d != "1"]
        summed = "".join([d for d in named if any(d not in dims for dims in given)])
        whole = defined.whole
        if defined.reduction != "sum":
            whole += defined.reduced
        whole += "".join([d for d in named if d not in "".join(defined.inputs)])
        return self.relate(values, f"{','.join(taken)}->{','.join(given)}", "sum", summed, whole)

    def dtypes(self, *values: Value) -> tuple[DType, ...]:
        return tuple([x.dtype for x in values[: len(self.defined.inputs)] if is_float(x.dtype)])

    def compute(
        self, arrays: Sequence[Array], offsets: Sequence[Shape], *, local: bool
    ) -> list[Array]:
        assert self.defined.gradient is not None
        found = self.call(self.defined.gradient, _wide(arrays), offsets, len(self.defined.inputs))
        pairs = [(x, dx) for x, dx in zip(arrays, found) if is_float(x.dtype)]
        return [np.zeros(x.shape) if dx is None else dx for x, dx in pairs]

    def kernel(self, *operands: Any) -> None:
        count = len(self.defined.inputs) + 2 * len(self.defined.outputs)
        self.fill(operands[:count], operands[count:-1], operands[-1], 0)
