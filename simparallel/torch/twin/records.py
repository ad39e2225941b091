"""What the ranks tell the twin, and what the twin tells the host."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simparallel.host.types import Array, Shape

SERVICE = "twin"
# An array travels under a digest of its bytes, once, however many ranks hold it.
Digest = bytes


class Introduction(NamedTuple):
    """A tensor that a rank mentions for the first time. `key` names it from then on.

    One that is not `trained` belongs to a module and to no optimizer. A DTensor gives the `whole`
    shape, its `mesh`, and the flat `indices` of its elements unless it has them all.
    """

    key: int
    name: str
    shape: Shape
    dtype: Any
    value: Digest
    trained: bool
    frozen: bool
    # The value of every element, if they are all the same.
    constant: float | None
    origin: Any = None
    whole: Shape | None = None
    mesh: tuple[int, ...] = ()
    indices: Digest | None = None


class Held(NamedTuple):
    """A tensor in one optimizer step: its value `before` and `after`, and its group's options."""

    key: int
    before: Digest
    gradient: Digest | None = None
    gradient_dtype: Any = None
    after: Digest | None = None
    options: dict[str, Any] | None = None
    # Whether the optimizer's step has reduced something, and the gradient after it if so.
    reduces: bool = False
    reduced: Digest | None = None


class Given(NamedTuple):
    """Something that the twin must be given too, such as a batch. `key` says where it arose.

    `stream` is the sampler's share or the generator's state that it came from. Equal data from
    two streams are equal by chance, and count twice.
    """

    key: tuple[Any, ...]
    digest: Digest | None
    detail: Any = None
    stream: Any = None


class Input(NamedTuple):
    """The first tensor that an outermost module was called on."""

    shape: Shape
    digest: Digest
    rows: frozenset[Digest]


@dataclass
class Record:
    """All that a rank did up to the end of an optimizer step, or with `last` up to its own end."""

    introductions: list[Introduction] = field(default_factory=list)
    trained: list[Held] = field(default_factory=list)
    # Modules' tensors that are in no optimizer, and at the end all that are in use.
    others: list[Held] = field(default_factory=list)
    given: list[Given] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    # The sum and the sum of squares of each module's outputs, in the first step.
    outputs: dict[str, tuple[float, float]] = field(default_factory=dict)
    # What the rank has been seen to do, from those below.
    habits: set[str] = field(default_factory=set)
    last: bool = False

    def digests(self) -> set[Digest]:
        found: list[Digest | None] = [x.digest for x in self.given]
        for new in self.introductions:
            found += [new.value, new.indices]
        for held in (*self.trained, *self.others):
            found += [held.before, held.gradient, held.after, held.reduced]
        return {digest for digest in found if digest is not None}


# It sends messages, as the stage of a pipeline does.
MESSAGES = "messages"
# Its modules communicate, other than through torch's data-parallel wrappers.
MODEL_PARALLEL = "model parallel"
# Its modules draw random numbers that the twin is not given.
DRAWS = "draws"
# It draws such numbers outside its modules, perhaps to make or mix its data.
CHANCE = "chance"
# It has run out of batches under torch's `Join`, while other ranks train on.
IDLES = "idles"


@dataclass
class Findings:
    """What has been compared. Each of the `doubts` makes the verdict inconclusive."""

    steps: int = 0
    parameters: int = 0
    elements: int = 0
    # The largest error of a gradient, as a share of the step's whole gradient.
    worst_error: float = 0.0
    # Whether any gradient has been other than zero.
    has_gradient: bool = False
    hazards: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    # The declarations that have matched something.
    declared: set[str] = field(default_factory=set)


class Offer(NamedTuple):
    """A rank has these arrays. It is told which to send, once the twin is near enough."""

    digests: set[Digest]


class Put(NamedTuple):
    record: Record
    arrays: dict[Digest, Array]


class Drops(NamedTuple):
    """A rank is about to apply dropout, with a generator in this state, to this input."""

    generator: Digest
    input: Digest


class Pull(NamedTuple):
    """The twin wants a rank's next record, and lacks all arrays but `has`. None means no more."""

    rank: int
    has: set[Digest]


class Tell(NamedTuple):
    """The twin's findings so far, with the error that ends the run if there is one."""

    findings: Findings
    error: Exception | None = None
