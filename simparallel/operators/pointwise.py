"""The element-wise family: one broadcasting rule and one kernel, around a function of numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from simparallel import kernels
from simparallel.graph import Rule, Value, letters
from simparallel.graph.dtypes import BOOL, FLOAT32, INT32, DType, is_float, promote
from simparallel.operators.base import Array, Domain, Draw, Operator, Sample, Shape, floats
from simparallel.operators.reduce import sum_to
from simparallel.operators.shape import Cast, Fill


class _Pointwise(Operator):
    """Applies `scalar` to each element of up to three inputs, which broadcast and promote.

    `result` is "same" (the inputs' dtype), "float" (likewise, but only floats will do) or "bool".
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
        return Rule(broadcasting(*[value.shape for value in inputs]))

    def dtypes(self, *inputs: Value) -> DType:
        if self.result == "float":
            return floats(*inputs)
        return BOOL if self.result == "bool" else inputs[0].dtype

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
        return cls(), [shape, *[broadcastable(draw, shape) for _ in range(cls.arity - 1)]]


def pointwise(
    name: str,
    reference: Callable[..., Any],
    scalar: Callable[..., Any],
    gradient: Callable[..., Any] | None = None,
    *,
    magnitude: Callable[..., Any] | None = None,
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
        "__module__": scalar.__module__,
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
    dtypes = [x.dtype for x in inputs if type(x) is Value]
    if len(dtypes) == len(inputs) and len(set(dtypes)) == 1:
        return inputs
    dtype = promote(BOOL, *dtypes)
    for x in inputs:
        if isinstance(x, float) and not is_float(dtype):
            dtype = FLOAT32
        elif type(x) is int and dtype == BOOL:
            dtype = INT32
    return [Cast(dtype)(x) if type(x) is Value else Fill(dtype, (), x)() for x in inputs]
