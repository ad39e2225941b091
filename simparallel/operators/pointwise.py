"""The element-wise family: one broadcasting rule and one kernel, around a function of numbers."""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from simparallel import kernels
from simparallel.dtypes import BOOL, FLOAT32, INT32, DType, computable, is_float, promote
from simparallel.graph import Rule, Spec, Value, letters
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Domain, Draw, Operator, Sample, floats, in_turn
from simparallel.operators.reduce import sum_to
from simparallel.operators.shape import Cast, Fill, same_shape


class _Pointwise(Operator):
    """Applies `scalar` to each element of up to three inputs, which broadcast and promote.

    The result has the inputs' dtype, which `result` restricts: "same" takes any, "number" all but
    booleans, and "float", "integer" and "logical" only those. "bool" takes any and gives booleans.
    """

    promotes = True
    arity: ClassVar[int] = 1
    result: ClassVar[str] = "same"
    scalar: ClassVar[Any]
    formula: ClassVar[Any] = None
    domain: ClassVar[Sequence[Domain | None]] = ()

    def __call__(self, *inputs: Any) -> Any:
        return super().__call__(*promoted(inputs))

    def rule(self, *inputs: Value) -> Rule:
        if len(inputs) != self.arity:
            raise ValueError(f"it takes {self.arity} tensors")
        for value in inputs:
            if value.shape != inputs[0].shape:
                return Rule(broadcasting(*[value.shape for value in inputs]))
        return same_shape(inputs[0], len(inputs))

    def dtypes(self, *inputs: Value) -> DType:
        if self.result == "float":
            return floats(*inputs)
        kind = inputs[0].dtype.kind
        if self.result == "number" and kind == "b":
            raise TypeError("it needs numbers; Cast the booleans")
        if self.result == "integer" and kind not in "iu":
            raise TypeError("it needs integers")
        if self.result == "logical" and kind != "b":
            raise TypeError("it needs booleans")
        return BOOL if self.result == "bool" else inputs[0].dtype

    def _in_turn(self, picks: Array, *stacks: Array) -> None:
        kernels.loops.apply_in_turn(self.scalar, picks, *stacks)

    @in_turn(_in_turn)
    def kernel(self, *operands: Array) -> None:
        kernels.loops.apply(self.scalar, *operands)

    def gradient(self, *values: Value) -> Any:
        if self.formula is None:
            return super().gradient(*values)
        gradients = self.formula(*values)
        if self.arity == 1:
            return gradients
        return [g and sum_to(g, x.shape) for g, x in zip(gradients, values)]

    def domains(self, *inputs: Value) -> Sequence[Domain | None]:
        return self.domain

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        if not cls.public:
            return None
        shapes = [shape, *[broadcastable(draw, shape) for _ in range(cls.arity - 1)]]
        dtype = {"integer": INT32, "logical": BOOL}.get(cls.result)
        if cls.result == "bool" and cls.arity == 2:
            dtype = draw.choice([INT32, INT32, None])  # random floats are never equal
        return cls(), [shape if dtype is None else Spec(shape, dtype) for shape in shapes]


class _Tuned(_Pointwise):
    """An element-wise operator of floats whose one attribute is its `scalar`'s last argument."""

    result = "float"

    def __post_init__(self) -> None:
        (name,) = [field.name for field in dataclasses.fields(self)]
        value = real(getattr(self, name), f"{type(self).__name__}'s {name}")
        self.normalise(**{name: value}, _tuning=np.array(value))

    def kernel(self, *operands: Array) -> None:
        kernels.loops.apply(self.scalar, *operands[:-1], vars(self)["_tuning"], operands[-1])

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        shapes = [shape, *[broadcastable(draw, shape) for _ in range(cls.arity - 1)]]
        return cls(draw.choice([0.5, 0.3, 1.25])), shapes  # type: ignore[call-arg]


def real(value: Any, what: str) -> float:
    """An attribute that must be a number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not float(value) >= 0:
        raise ValueError(f"{what} must be at least 0, not {value!r}.")
    return float(value)


def flat(*values: Value) -> tuple[None, ...]:
    """The gradient of a function that is constant between its steps."""
    return (None,) * (len(values) - 2)


def pointwise(
    name: str,
    reference: Callable[..., Any],
    scalar: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    *,
    magnitude: Callable[..., Any] | None = None,
    doc: str | None = None,
    **traits: Any,
) -> type[_Pointwise]:
    """Define an element-wise operator.

    `reference` takes arrays and `scalar` numbers. `gradient(*inputs, out, dout)` may ignore
    broadcasting. `magnitude(*inputs)` is needed where terms cancel inside the formula. `traits`
    set the class variables of the family and of Operator.
    """
    members = {
        "arity": scalar.__code__.co_argcount,
        "reference": staticmethod(reference),
        "scalar": staticmethod(scalar),
        "formula": gradient and staticmethod(gradient),
        # The caller's, as for a namedtuple, so that pickle finds the class.
        "__module__": sys._getframe(1).f_globals["__name__"],
        "__doc__": doc,
        **traits,
    }
    if magnitude:
        members["magnitude"] = lambda self, inputs, outputs: magnitude(*inputs)
    return type(name, (_Pointwise,), members)


@lru_cache(maxsize=4096)
def broadcasting(*shapes: Shape) -> str:
    """The text of the rule by which these shapes broadcast."""
    ndim = max(map(len, shapes))
    dims = letters(ndim)
    full = [max(sizes) for sizes in zip(*[(1,) * (ndim - len(s)) + s for s in shapes])]
    operands = [
        "".join(
            ["1" if size == 1 != full[d] else dims[d] for d, size in enumerate(s, ndim - len(s))]
        )
        for s in shapes
    ]
    return f"{','.join(operands)}->{dims}"


def broadcastable(draw: Draw, shape: Shape) -> Shape:
    """A random shape that broadcasts to `shape`."""
    if draw.choice([True, False]):
        return shape
    return tuple(draw.choice([size, 1]) for size in shape[draw.integer(0, len(shape)) :])


def promoted(inputs: Sequence[Any]) -> Sequence[Value]:
    """Values of one dtype. A Python number takes the tensors' dtype if it is of their kind."""
    for x in inputs:
        if type(x) is not Value or x.dtype != inputs[0].dtype:
            break
    else:
        return inputs
    dtype = promote(BOOL, *[x.dtype for x in inputs if type(x) is Value])
    for x in inputs:
        if isinstance(x, float) and not is_float(dtype):
            dtype = FLOAT32
        elif type(x) is int and dtype == BOOL:
            dtype = INT32
    return [Cast(dtype)(x) if type(x) is Value else Fill(dtype, (), x)() for x in inputs]


def widest(x: Value) -> Value:
    """x in at least float32, so that the steps of an expansion do not each round to 16 bits."""
    result: Value = Cast(computable(x.dtype))(x)
    return result
