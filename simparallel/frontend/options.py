"""The refusal of a misspelt option."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable


def require_known(taker: str, given: Iterable[str], known: Collection[str], hint: str = "") -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, 1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else hint
            raise ValueError(f"{taker} has no option {name!r}. {advice}".rstrip())
