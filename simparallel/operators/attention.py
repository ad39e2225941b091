"""Attention as one operator, whose key and value heads may each serve a group of query heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simparallel.arguments import at_least, one_of
from simparallel.dtypes import BOOL, DType
from simparallel.errors import Unsupported
from simparallel.graph import Blocks, Rule, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, floats
from simparallel.operators.contraction import Contract
from simparallel.operators.language import diagonals
from simparallel.operators.logic import Greater, where
from simparallel.operators.pointwise import widest
from simparallel.operators.reduce import ReduceSum
from simparallel.operators.shape import Cast, Reshape
from simparallel.operators.softmax import Softmax

# A query's dimensions once its heads are taken apart: batch, sequence, key head, place in that
# head's group, and width. A key has t for s, and no g.
_APART = {"BSH": "bsngd", "SBH": "sbngd", "BSND": "bsngd", "BNSD": "bngsd"}
_SCORES = "bngst"
_UNLIMITED = 2147483647
# The score of a hidden key. A query that sees no key weighs them all alike.
_HIDDEN = -3e38
# The values of sparse_mode that hide later keys, counted from the first key or from the last.
_FROM_FIRST, _FROM_LAST = 2, 3


class FlashAttentionScore(Operator):
    """`softmax(scale_value * query @ key.T) @ value` for each head, without the keys that an
    optional mask marks. `sparse_mode` 2 and 3 take no mask, and hide later keys."""

    head_num: int = 1
    keep_prob: float = 1.0
    scale_value: float = 1.0
    pre_tokens: int = _UNLIMITED
    next_tokens: int = _UNLIMITED
    inner_precise: int = 0
    input_layout: str = "BSH"
    sparse_mode: int = 0

    roundings = 48
    ndims = range(3, 5)

    def __post_init__(self) -> None:
        at_least("head_num", self.head_num, 1)
        one_of("input_layout", self.input_layout, (*_APART, "TND"))
        banded = self.sparse_mode == 0 and min(self.pre_tokens, self.next_tokens) < _UNLIMITED
        lacking = {
            "keep_prob below 1": self.keep_prob != 1,
            "the layout TND": self.input_layout == "TND",
            f"sparse_mode {self.sparse_mode}": self.sparse_mode not in range(4),
            "pre_tokens or next_tokens in sparse_mode 0": banded,
        }
        for what in filter(lacking.get, lacking):
            raise Unsupported(f"FlashAttentionScore with {what} is not supported.")

    @property
    def causal(self) -> bool:
        return self.sparse_mode in (_FROM_FIRST, _FROM_LAST)

    def _key_heads(self, query: Shape, key: Shape) -> int:
        layout = self.input_layout
        if len(query) != len(layout) or len(key) != len(layout):
            raise ValueError(f"the layout {layout} has {len(layout)} dimensions")
        at = layout.index("N" if "N" in layout else "H")
        each, rest = divmod(query[at], self.head_num)
        if rest or ("N" in layout and each != 1) or key[at] % each:
            raise ValueError(f"its query and key do not fit head_num {self.head_num}")
        if self.head_num % (key[at] // each):
            raise ValueError(f"its key's heads must divide head_num {self.head_num}")
        return key[at] // each

    def rule(self, query: Value, key: Value, value: Value, *masks: Value) -> Rule:
        heads = self._key_heads(query.shape, key.shape)
        if value.shape != key.shape or len(masks) > (0 if self.causal else 1):
            raise ValueError("it takes a value of the key's shape, and one mask unless causal")
        # The factor h counts the key's heads, or the query's if they share one.
        ours = self.input_layout.translate(str.maketrans("BSHND", "bsqqd"))
        theirs = self.input_layout.translate(str.maketrans("BSHND", "btkkd"))
        operands = [ours, theirs, theirs]
        for mask in masks:
            batch = "b" if mask.ndim == 4 and mask.shape[0] > 1 else "1"
            operands.append("st" if mask.ndim == 2 else f"{batch}1st")
        whole = "td" if "d" in ours else "t"
        return Rule(
            f"{','.join(operands)}->{ours}",
            sum=whole,
            whole=whole if heads > 1 else whole + "k",
            tied=dict.fromkeys("qk" if heads > 1 else "q", Blocks("h")),
            sizes={"h": heads if heads > 1 else self.head_num},
        )

    def dtypes(self, *inputs: Value) -> DType:
        if any(mask.dtype.kind not in "bu" for mask in inputs[3:]):
            raise TypeError("its mask must hold booleans or unsigned integers")
        return floats(*inputs[:3], same=True)

    def _apart(self, query: Shape, key: Shape) -> tuple[tuple[str, Shape], tuple[str, Shape]]:
        """The letters and the shape of the query and of the key, with their heads taken apart."""
        layout, heads = self.input_layout, self._key_heads(query, key)
        sizes = {"n": heads, "g": self.head_num // heads, "b": query[layout.index("B")]}
        sizes |= {"s": query[layout.index("S")], "t": key[layout.index("S")]}
        sizes["d"] = query[-1] if "D" in layout else query[-1] // self.head_num
        ours = _APART[layout]
        theirs = ours.replace("s", "t").replace("g", "")
        return (ours, tuple(map(sizes.__getitem__, ours))), (
            theirs,
            tuple(map(sizes.__getitem__, theirs)),
        )

    def _last_seen(self, rows: int, columns: int) -> int:
        return columns - rows if self.sparse_mode == _FROM_LAST else 0

    def _attend(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """The result, and the scale of its rounding."""
        query, key, value, *masks = inputs
        (ours, own), (theirs, other) = self._apart(query.shape, key.shape)
        q, k, v = query.reshape(own), key.reshape(other), value.reshape(other)
        product, mix = f"{ours},{theirs}->{_SCORES}", f"{_SCORES},{theirs}->{ours}"
        scores = np.einsum(product, q, k) * self.scale_value
        sizes = np.einsum(product, abs(q), abs(k)) * abs(self.scale_value)
        rows, columns = scores.shape[-2:]
        hidden = [x.reshape(-1, 1, 1, rows, columns) != 0 for x in masks]
        if self.causal:
            hidden = [~np.tri(rows, columns, self._last_seen(rows, columns), bool)]
        for mask in hidden:
            scores, sizes = np.where(mask, _HIDDEN, scores), np.where(mask, 0, sizes)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        sizes = np.where(np.isneginf(scores), 0, sizes)  # such a weight is exactly 0
        spread = weights * (1 + sizes.max(-1, keepdims=True))
        found = np.einsum(mix, weights, v), np.einsum(mix, spread, abs(v))
        return found[0].reshape(query.shape), found[1].reshape(query.shape)

    def reference(self, *inputs: Array) -> Array:
        return self._attend(inputs)[0]

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self._attend(inputs)[1]

    def _weights(self, query: Value, key: Value, masks: Sequence[Value]) -> tuple[Value, Any]:
        """Each query's weights for the keys, and the mask of those that are hidden, if any."""
        (ours, own), (theirs, other) = self._apart(query.shape, key.shape)
        q, k = Reshape(own)(widest(query)), Reshape(other)(widest(key))
        scores = Contract(f"{ours},{theirs}->{_SCORES}")(q, k) * self.scale_value
        rows, columns = scores.shape[-2:]
        hidden = None
        for mask in masks:
            hidden = Reshape((-1, 1, 1, rows, columns))(Cast(BOOL)(mask))
        if self.causal:
            hidden = Greater()(diagonals(rows, columns), self._last_seen(rows, columns))
        return Softmax()(where(hidden, _HIDDEN, scores) if hidden else scores), hidden

    def expand(self, query: Value, key: Value, value: Value, *masks: Value) -> Value:
        (ours, _), (theirs, other) = self._apart(query.shape, key.shape)
        weights, _ = self._weights(query, key, masks)
        mixed = Contract(f"{_SCORES},{theirs}->{ours}")(weights, Reshape(other)(widest(value)))
        return Cast(query.dtype)(Reshape(query.shape)(mixed))

    def gradient(self, query: Value, key: Value, value: Value, *rest: Value) -> list[Any]:
        *masks, _, dout = rest
        (ours, own), (theirs, other) = self._apart(query.shape, key.shape)
        weights, hidden = self._weights(query, key, masks)
        q, dmixed = (Reshape(own)(widest(x)) for x in (query, dout))
        k, v = (Reshape(other)(widest(x)) for x in (key, value))
        dweights = Contract(f"{ours},{theirs}->{_SCORES}")(dmixed, v)
        shares = dweights - ReduceSum(True, -1)(dweights * weights)
        dscores = weights * shares * self.scale_value
        dscores = where(hidden, 0, dscores) if hidden else dscores
        to_keys = Contract(f"{_SCORES},{ours}->{theirs}")
        return [
            Reshape(query.shape)(Contract(f"{_SCORES},{theirs}->{ours}")(dscores, k)),
            Reshape(key.shape)(to_keys(dscores, q)),
            Reshape(key.shape)(to_keys(weights, dmixed)),
            *[None] * len(masks),
        ]

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        layout = draw.choice(["BSH", "SBH"] if len(shape) == 3 else ["BNSD", "BSND"])
        sizes = dict(zip(layout, shape))
        total = sizes.get("N") or sizes["H"]
        heads = sizes.get("N") or draw.choice([n for n in (2, 4, 3, 1) if total % n == 0])
        group = draw.choice([n for n in (1, 2, heads) if heads % n == 0])
        theirs = sizes | {"S": draw.size(), "N": total // group, "H": total // group}
        key, mode = tuple([theirs[letter] for letter in layout]), draw.choice([0, 0, 2, 3])
        inputs: list[Any] = [shape, key, key]
        if mode == 0 and draw.choice([False, True]):
            lead = draw.choice([(), (1, 1), (sizes["B"], 1)])
            inputs.append(Spec((*lead, sizes["S"], theirs["S"]), BOOL))
        scale = draw.choice([1.0, 0.25])
        return cls(heads, scale_value=scale, input_layout=layout, sparse_mode=mode), inputs
