"""Attention as one operator, whose key and value heads may each serve a group of query heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from simparallel.arguments import at_least, one_of
from simparallel.dtypes import BOOL, DType
from simparallel.errors import Unsupported
from simparallel.graph import Blocks, Rule, Spec, Value
from simparallel.host.types import Array, Shape
from simparallel.operators.base import Draw, Operator, Sample, floats
from simparallel.operators.contraction import Contract
from simparallel.operators.language import diagonals
from simparallel.operators.logic import Greater, Less, LogicalOr, where
from simparallel.operators.pointwise import widest
from simparallel.operators.reduce import ReduceSum, sum_to
from simparallel.operators.shape import Cast, Reshape
from simparallel.operators.softmax import Softmax

# A query's dimensions once its heads are taken apart: batch, sequence, key head, place in that
# head's group, and width. A key has t for s, and no g. A value and the result have e for d.
_APART = {"BSH": "bsngd", "SBH": "sbngd", "BSND": "bsngd", "BNSD": "bngsd"}
_SCORES = "bngst"
_UNLIMITED = 2147483647
# The score of a hidden key. A query that sees no key weighs them all alike.
_HIDDEN = -3e38
# The values of sparse_mode. The last three hide keys by their position alone: later ones, counted
# from the first key or from the last, or those outside a band that is counted from the last.
_MASK_IN_BAND, _MASK, _FROM_FIRST, _FROM_LAST, _BAND = range(5)
_POSITIONAL = (_FROM_FIRST, _FROM_LAST, _BAND)

T = TypeVar("T", Array, Value)


class _Form(NamedTuple):
    """An operand with its heads taken apart."""

    letters: str
    shape: Shape


class _Forms(NamedTuple):
    query: _Form
    key: _Form
    value: _Form
    result: _Form

    @property
    def scoring(self) -> str:
        return f"{self.query.letters},{self.key.letters}->{_SCORES}"

    @property
    def mixing(self) -> str:
        return f"{_SCORES},{self.value.letters}->{self.result.letters}"


class FlashAttentionScore(Operator):
    """`softmax(scale_value * (query @ key.T + shift)) @ value` for each head.

    After (query, key, value) come a shift if it is `shifted`, booleans for the weights that dropout
    keeps if `keep_prob` is below 1, and an optional mask of the keys to hide. `sparse_mode` 2 to 4
    take no mask: they hide later keys, or those beyond `pre_tokens` and `next_tokens`.
    """

    head_num: int = 1
    keep_prob: float = 1.0
    scale_value: float = 1.0
    pre_tokens: int = _UNLIMITED
    next_tokens: int = _UNLIMITED
    inner_precise: int = 0
    input_layout: str = "BSH"
    sparse_mode: int = 0
    shifted: bool = False

    roundings = 48
    ndims = range(3, 5)

    def __post_init__(self) -> None:
        at_least("head_num", self.head_num, 1)
        one_of("input_layout", self.input_layout, (*_APART, "TND"))
        if not 0 < self.keep_prob <= 1:
            raise ValueError(f"keep_prob must be above 0 and at most 1, not {self.keep_prob!r}.")
        if self.input_layout == "TND":
            raise Unsupported("FlashAttentionScore with the layout TND is not supported.")
        if self.sparse_mode not in range(5):
            mode = self.sparse_mode
            raise Unsupported(f"FlashAttentionScore with sparse_mode {mode} is not supported.")

    @property
    def takes_mask(self) -> bool:
        return self.sparse_mode not in _POSITIONAL

    def _extras(self, extras: Sequence[T]) -> tuple[T | None, T | None, T | None]:
        """The shift, dropout's mask and the mask of hidden keys."""
        needed = self.shifted + (self.keep_prob < 1)
        if not needed <= len(extras) <= needed + self.takes_mask:
            raise ValueError(
                "it takes a shift if shifted, a mask for dropout, and one for the keys"
            )
        given = iter(extras)
        shift = next(given) if self.shifted else None
        kept = next(given) if self.keep_prob < 1 else None
        return shift, kept, next(given, None)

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

    def rule(self, query: Value, key: Value, value: Value, *extras: Value) -> Rule:
        heads, merged = self._key_heads(query.shape, key.shape), "H" in self.input_layout
        if value.shape[:-1] != key.shape[:-1] or (merged and value.shape[-1] % heads):
            raise ValueError("its value may differ from its key only in the width of a head")
        # The factor h counts the key's heads, or the query's if they share one.
        operands = [
            self.input_layout.translate(str.maketrans("BSHND", letters))
            for letters in ("bsqqd", "btkkd", "btvke", "bsoqe")
        ]
        result, sizes = operands.pop(), {"h": heads if heads > 1 else self.head_num}
        if merged:
            sizes["o"] = value.shape[-1] // heads * self.head_num
        shift, kept, mask = self._extras(extras)
        for by_head in (shift, kept):
            if by_head is not None:
                operands.append("bnst" if by_head.shape[:1] != (1,) else "1nst")
                sizes["n"] = self.head_num
        if mask is not None:
            batch = "b" if mask.ndim == 4 and mask.shape[0] > 1 else "1"
            operands.append("st" if mask.ndim == 2 else f"{batch}1st")
        text = f"{','.join(operands)}->{result}"

        def present(letters: str) -> str:
            return "".join([letter for letter in letters if letter in text])

        return Rule(
            text,
            sum=present("td"),
            whole=present("tde" if heads > 1 else "tdekv"),
            tied=dict.fromkeys(present("qonkv" if heads > 1 else "qon"), Blocks("h")),
            sizes=sizes,
        )

    def dtypes(self, query: Value, key: Value, value: Value, *extras: Value) -> DType:
        shift, kept, mask = self._extras(extras)
        if (mask and mask.dtype.kind not in "bu") or (kept and kept.dtype != BOOL):
            raise TypeError("its masks must hold booleans, or for the keys unsigned integers")
        return floats(query, key, value, shift or query, same=True)

    def _apart(self, query: Shape, key: Shape, value: Shape) -> _Forms:
        layout, heads = self.input_layout, self._key_heads(query, key)
        sizes = {"n": heads, "g": self.head_num // heads, "b": query[layout.index("B")]}
        sizes |= {"s": query[layout.index("S")], "t": key[layout.index("S")]}
        sizes["d"] = query[-1] if "D" in layout else query[-1] // self.head_num
        sizes["e"] = value[-1] if "D" in layout else value[-1] // heads
        ours = _APART[layout]
        theirs = ours.replace("s", "t").replace("g", "")
        forms = ours, theirs, theirs.replace("d", "e"), ours.replace("d", "e")
        return _Forms(*[_Form(x, tuple([sizes[letter] for letter in x])) for x in forms])

    def _seen(self, rows: int, columns: int, *, masked: bool) -> tuple[int, int] | None:
        """The least and the greatest column less row that a query sees, if that is limited."""
        last, reach = columns - rows, rows + columns
        before, after = min(self.pre_tokens, reach), min(self.next_tokens, reach)
        banded = masked and min(before, after) < reach
        return {
            _MASK_IN_BAND: (-before, after) if banded else None,
            _MASK: None,
            _FROM_FIRST: (-reach, 0),
            _FROM_LAST: (-reach, last),
            _BAND: (last - before, last + after),
        }[self.sparse_mode]

    def _attend(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """The result, and the scale of its rounding."""
        forms, (shift, kept, mask) = (
            self._apart(*[x.shape for x in inputs[:3]]),
            self._extras(inputs[3:]),
        )
        q, k, v = (x.reshape(form.shape) for x, form in zip(inputs[:3], forms))
        scores, sizes = np.einsum(forms.scoring, q, k), np.einsum(forms.scoring, abs(q), abs(k))
        by_head, (rows, columns) = (-1, *scores.shape[1:]), scores.shape[-2:]
        if shift is not None:
            scores, sizes = scores + shift.reshape(by_head), sizes + abs(shift).reshape(by_head)
        scores, sizes = scores * self.scale_value, sizes * abs(self.scale_value)
        hidden = [] if mask is None else [mask.reshape(-1, 1, 1, rows, columns) != 0]
        if seen := self._seen(rows, columns, masked=mask is not None):
            hidden += [
                np.tri(rows, columns, seen[0] - 1, bool),
                ~np.tri(rows, columns, seen[1], bool),
            ]
        for marks in hidden:
            scores, sizes = np.where(marks, _HIDDEN, scores), np.where(marks, 0, sizes)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        if kept is not None:
            weights = np.where(kept.reshape(by_head), weights / self.keep_prob, 0)
        sizes = np.where(np.isneginf(scores), 0, sizes)  # such a weight is exactly 0
        spread = weights * (1 + sizes.max(-1, keepdims=True))
        found = np.einsum(forms.mixing, weights, v), np.einsum(forms.mixing, spread, abs(v))
        shape = (*inputs[0].shape[:-1], -1)
        return found[0].reshape(shape), found[1].reshape(shape)

    def reference(self, *inputs: Array) -> Array:
        return self._attend(inputs)[0]

    def magnitude(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Array:
        return self._attend(inputs)[1]

    def _weights(
        self, forms: _Forms, q: Value, k: Value, extras: Sequence[Value]
    ) -> tuple[Value, Any]:
        """Each query's weights for the keys, and the mask of those that are hidden, if any."""
        scores, (shift, _, mask) = Contract(forms.scoring)(q, k), self._extras(extras)
        if shift:
            scores = scores + Reshape((-1, *scores.shape[1:]))(widest(shift))
        scores, (rows, columns) = scores * self.scale_value, scores.shape[-2:]
        hidden = mask and Reshape((-1, 1, 1, rows, columns))(Cast(BOOL)(mask))
        if seen := self._seen(rows, columns, masked=mask is not None):
            offsets = diagonals(rows, columns)
            outside = Greater()(offsets, seen[1])
            if seen[0] > -rows:
                outside = LogicalOr()(outside, Less()(offsets, seen[0]))
            hidden = LogicalOr()(hidden, outside) if hidden else outside
        return Softmax()(where(hidden, _HIDDEN, scores) if hidden else scores), hidden

    def _dropped(self, weights: Value, extras: Sequence[Value]) -> Value:
        if not (kept := self._extras(extras)[1]):
            return weights
        return where(Reshape((-1, *weights.shape[1:]))(kept), weights / self.keep_prob, 0)

    def expand(self, query: Value, key: Value, value: Value, *extras: Value) -> Value:
        forms = self._apart(query.shape, key.shape, value.shape)
        q, k, v = (Reshape(form.shape)(widest(x)) for x, form in zip((query, key, value), forms))
        weights, _ = self._weights(forms, q, k, extras)
        mixed = Contract(forms.mixing)(self._dropped(weights, extras), v)
        return Cast(query.dtype)(Reshape((*query.shape[:-1], -1))(mixed))

    def gradient(self, query: Value, key: Value, value: Value, *rest: Value) -> list[Any]:
        *extras, _, dout = rest
        forms = self._apart(query.shape, key.shape, value.shape)
        operands = zip((query, key, value, dout), forms)
        q, k, v, dmixed = (Reshape(form.shape)(widest(x)) for x, form in operands)
        ours, theirs, values, results = (form.letters for form in forms)
        weights, hidden = self._weights(forms, q, k, extras)
        dweights = self._dropped(Contract(f"{results},{values}->{_SCORES}")(dmixed, v), extras)
        shares = dweights - ReduceSum(True, -1)(dweights * weights)
        dscores = weights * shares * self.scale_value
        dscores = where(hidden, 0, dscores) if hidden else dscores
        dvalues = Contract(f"{_SCORES},{results}->{values}")(self._dropped(weights, extras), dmixed)
        found = [
            Reshape(query.shape)(Contract(f"{_SCORES},{theirs}->{ours}")(dscores, k)),
            Reshape(key.shape)(Contract(f"{_SCORES},{ours}->{theirs}")(dscores, q)),
            Reshape(value.shape)(dvalues),
            *[None] * len(extras),
        ]
        if self.shifted:
            found[3] = sum_to(Reshape((-1, *extras[0].shape[1:]))(dscores), extras[0].shape)
        return found

    @classmethod
    def sample(cls, draw: Draw, shape: Shape) -> Sample:
        layout = draw.choice(["BSH", "SBH"] if len(shape) == 3 else ["BNSD", "BSND"])
        sizes = dict(zip(layout, shape))
        total = sizes.get("N") or sizes["H"]
        heads = sizes.get("N") or draw.choice([n for n in (2, 4, 3, 1) if total % n == 0])
        group = draw.choice([n for n in (1, 2, heads) if heads % n == 0])
        theirs = sizes | {"S": draw.size(), "N": total // group, "H": total // group}
        key, mode = tuple([theirs[letter] for letter in layout]), draw.choice([0, 0, 2, 3, 4])
        inputs: list[Any] = [shape, key, (*key[:-1], key[-1] * draw.choice([1, 1, 2]))]
        scores = heads, sizes["S"], theirs["S"]
        if shifted := draw.choice([False, False, True]):
            inputs.append((draw.choice([sizes["B"], 1]), *scores))
        if (keep := draw.choice([1.0, 1.0, 0.75])) < 1:
            inputs.append(Spec((sizes["B"], *scores), BOOL))
        if mode == 0 and draw.choice([False, True]):
            lead = draw.choice([(), (1, 1), (sizes["B"], 1)])
            inputs.append(Spec((*lead, *scores[1:]), BOOL))
        band = draw.choice([(_UNLIMITED, _UNLIMITED), (2, 0), (1, 3)])
        scale = draw.choice([1.0, 0.25])
        return cls(heads, keep, scale, *band, 0, layout, mode, shifted), inputs
