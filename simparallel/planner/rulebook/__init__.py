"""What each `rules=` accepts, and where MindSpore's own numbers would be wrong.

`books` holds the rulebooks. The other modules hold MindSpore's entries, one family to a module.
"""

from simparallel.planner.rulebook.books import BY_NAME, Rulebook
from simparallel.planner.rulebook.entries import Entry, Hazard, Refusal, Strategy

__all__ = ["BY_NAME", "Entry", "Hazard", "Refusal", "Rulebook", "Strategy"]
