"""What an operator defines, and the registry that enrols it in the frontend and the tests."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from simparallel.dtypes import DType, is_float, promote
from simparallel.errors import Unsupported
from simparallel.graph import Rule, Spec, Value, current
from simparallel.host.types import Array, Shape

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[type], type]:
        return lambda cls: cls


# An operator and its inputs. A bare shape stands for a float tensor.
Sample = tuple["Operator", list[Any]]
T = TypeVar("T")

REGISTRY: dict[str, type[Operator]] = {}


class Domain(NamedTuple):
    """Where test inputs are drawn: [low, high), in integers if the tensor holds integers."""

    low: float
    high: float


POSITIVE = Domain(0.5, 2.0)


class Draw(Protocol):
    """The source of choices for `Operator.sample`. Earlier and smaller choices are simpler."""

    def integer(self, low: int, high: int) -> int:
        """An integer from low to high, both included."""

    def choice(self, options: Sequence[T]) -> T: ...

    def size(self) -> int:
        """The size of a dimension that is worth splitting."""


class Site(Protocol):
    """Where a rank's shards lie. Operands are numbered inputs first, then outputs."""

    def shape(self, operand: int) -> Shape:
        """The operand's global shape."""

    def offset(self, operand: int) -> Shape:
        """The global index of the first element of this rank's shard."""


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """An operator: a frozen dataclass of its attributes, named and ordered as in MindSpore.

    A subclass gives a `rule`, a NumPy `reference`, a `gradient`, a `sample`, and one of `kernel`,
    `view` or `expand`. A class whose name starts with "_" is a family, and is not registered.
    """

    # Whether `ops` offers it; the fields that are passed at the call, after the tensors; how
    # many outputs the caller sees; and {input: output} for parameters that it updates.
    public: ClassVar[bool] = True
    arguments: ClassVar[tuple[str, ...]] = ()
    visible: ClassVar[int | None] = None
    writes: ClassVar[dict[int, int]] = {}
    # It takes no strategy, and adopts the layouts of its operands.
    follows: ClassVar[bool] = False
    # Its inputs may be Python numbers, which take the dtype of the tensors beside them.
    promotes: ClassVar[bool] = False
    # It stands for a hand-written collective: other ranks wait for its gradient, used or not.
    remote: ClassVar[bool] = False
    # Its `gradient` is called even if no gradient reaches it, with None.
    insistent: ClassVar[bool] = False
    # Its kernel is a user's, which may never return from values that it was not meant for.
    custom: ClassVar[bool] = False
    # Its kernel takes a Site as a last argument.
    positional: ClassVar[bool] = False
    # Rounding. `exact`: none at all. `linear`: a sum of products of its inputs. `additive`: its
    # inputs' errors reach its result unscaled. `roundings`: how many, beside the summed terms.
    exact: ClassVar[bool] = False
    linear: ClassVar[bool] = False
    additive: ClassVar[bool] = False
    roundings: ClassVar[int] = 2
    # The inputs whose gradient is a convention, and not the derivative.
    conventional: ClassVar[tuple[int, ...]] = ()
    # The numbers of dimensions that `sample` accepts.
    ndims: ClassVar[range] = range(5)

    # kernel(*inputs, *outputs) fills one rank's outputs.
    kernel: ClassVar[Any] = None
    # view(*inputs, shape) returns one rank's output without computing anything.
    view: ClassVar[Any] = None
    # expand(*inputs) applies simpler operators, if it has no kernel or a coupled factor is split.
    expand: ClassVar[Any] = None
    # magnitude(inputs, outputs) gives each element's sum of absolute terms, with which rounding
    # scales. It is needed where terms cancel, unless the operator is `linear`.
    magnitude: ClassVar[Any] = None
    # Its fields.
    _names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if any("ClassVar" not in str(kind) for kind in inspect.get_annotations(cls).values()):
            # Generating `==`, `hash` and `repr` for each class would slow the import.
            dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
            cls._names = tuple([field.name for field in dataclasses.fields(cls)])
        if not cls.__name__.startswith("_"):
            REGISTRY[cls.__name__] = cls

    def _values(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self._names])

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return other._values() == self._values()

    if TYPE_CHECKING:  # or mypy takes the classes themselves for unhashable
        __hash__: ClassVar[Any]
    else:

        def __hash__(self) -> int:
            return hash(self._values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in zip(self._names, self._values()))
        return f"{type(self).__qualname__}({fields})"

    def __post_init__(self) -> None:
        """Validate the attributes, and `normalise` them."""

    def normalise(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __call__(self, *inputs: Any) -> Any:
        """Add this operator to the graph being traced. Returns a Value, or a tuple of them."""
        outputs = current().add(self, inputs).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def rule(self, *inputs: Any, **_: Any) -> Rule:
        """The sharding rule for inputs of these shapes. Raises ValueError if they do not fit."""
        raise Unsupported(f"{type(self).__name__} has no sharding rule.")

    def dtypes(self, *inputs: Any, **_: Any) -> DType | tuple[DType, ...]:
        """The dtype of all outputs, or of each. Raises TypeError if the inputs do not fit."""
        result: DType = inputs[0].dtype
        return result

    def reference(self, *inputs: Any, **_: Any) -> Any:
        """The unsharded result, in plain NumPy. Floats arrive as float64."""
        raise Unsupported(f"{type(self).__name__} has no reference.")

    def gradient(self, *values: Any, **_: Any) -> Any:
        """(*inputs, *outputs, *upstream gradients) to each input's gradient, or None for zero."""
        raise Unsupported(f"The gradient of {type(self).__name__} is not supported.")

    def domains(self, *inputs: Any, **_: Any) -> Sequence[Domain | None]:
        """The valid range of each leading input; None where any value will do."""
        return ()

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample | None:
        """A random instance and its inputs, of which the first has `shape` if it can.

        None says that the operator is tested through the gradient or expansion of another.
        """
        return None


def in_turn(stacked: Callable[..., None]) -> Callable[[T], T]:
    """Give a kernel a form that loops over ranks in compiled code, as `kernels` describes.

    It is called as `stacked(op, picks, *inputs, *outputs)`, with stacks of one float dtype. Of
    a Site it gets only the first input's global `shape`. It belongs to this very kernel, so a
    subclass that has another does not inherit it.
    """

    def attach(kernel: T) -> T:
        vars(kernel)["in_turn"] = stacked
        return kernel

    return attach


def floats(*inputs: Value | Spec, same: bool = False) -> DType:
    """The promoted dtype of inputs that must all be floats."""
    dtypes = []
    for value in inputs:
        if not is_float(value.dtype):
            raise TypeError("it needs floats")
        dtypes.append(value.dtype)
    if same and dtypes.count(dtypes[0]) < len(dtypes):
        raise TypeError("its inputs must have one dtype; Cast one of them")
    return promote(*dtypes)


def integers(value: Value | Spec, what: str) -> None:
    if value.dtype.kind not in "iu":
        raise TypeError(f"its {what} must be integers")


def int_tuple(value: Any, what: str) -> Shape:
    """An int, or a list or tuple of ints, as a tuple."""
    found = []
    for item in value if isinstance(value, (tuple, list)) else (value,):
        if not isinstance(item, (int, np.integer)) or isinstance(item, bool):
            raise TypeError(f"{what} must be an int or a tuple of ints, not {value!r}.")
        found.append(int(item))
    return tuple(found)


def dimension(axis: int, ndim: int) -> int:
    """A possibly negative axis as an index from the left."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def fold(array: Array, *cuts: int) -> Array:
    """A view that merges the dimensions between the cuts: `fold(x, 1, 2)` is 3-D."""
    shape, edges = array.shape, (0, *cuts, array.ndim)
    return array.reshape([math.prod(shape[low:high]) for low, high in zip(edges, edges[1:])])  # noqa: RUF007


def wanted(value: Value) -> bool:
    """In `gradient`: whether anything takes this input's. One that nothing takes is dropped."""
    adjoint = current().adjoint
    return adjoint is None or value in adjoint.wanted


def only_first(operator: Operator, upstream: Sequence[Value | None]) -> None:
    """Refuse a gradient through an operator's auxiliary outputs."""
    if any(gradient is not None for gradient in upstream):
        raise Unsupported(
            f"Only the first output of {type(operator).__name__} can be differentiated."
        )


def require_nchw(data_format: str) -> None:
    if data_format != "NCHW":
        raise Unsupported(f"data_format={data_format!r} is not supported; only 'NCHW' is.")
