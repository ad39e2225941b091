"""Users' text, made safe for a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """Control characters, which could steer a terminal or reorder a line, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """`printable`, for a message of several lines."""
    return "\n".join(map(printable, text.split("\n")))
