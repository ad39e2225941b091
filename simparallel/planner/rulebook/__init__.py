"""What MindSpore accepts, and where its own numbers would be wrong. One module per family."""

import importlib
import pkgutil

from simparallel.planner.rulebook.entries import Entry, Hazard, Refusal, Strategy, entry_for

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["Entry", "Hazard", "Refusal", "Strategy", "entry_for"]
