"""One module per operator family. Importing a module here registers its operators."""

import importlib
import pkgutil

from simparallel.operators.base import REGISTRY, Operator

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["REGISTRY", "Operator"]
