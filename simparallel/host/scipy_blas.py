"""SciPy's BLAS, without the rest of `scipy.linalg`, whose import takes longer than Numba's.

It relies on where SciPy keeps the extension, which is why setup.cfg has an upper bound on SciPy.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType

_NAME = "scipy.linalg.cython_blas"


@cache
def load() -> ModuleType:
    """The extension module. Loading it loads the library."""
    import scipy

    if "scipy.linalg" not in sys.modules:
        spec = PathFinder.find_spec(_NAME, [os.path.join(x, "linalg") for x in scipy.__path__])
        if spec and spec.loader:
            with suppress(ImportError):
                module = module_from_spec(spec)
                spec.loader.exec_module(module)
                # It enters itself in sys.modules, so an import would not bind it in its package.
                if package := sys.modules.get("scipy.linalg"):  # which another thread has begun
                    vars(package)["cython_blas"] = module
                else:
                    sys.modules.pop(_NAME, None)
                return module
    return importlib.import_module(_NAME)


def address(function: str) -> int:
    """Where a routine such as "sgemm" lies in this process."""
    capsule, api = load().__pyx_capi__[function], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return int(pointer_of(capsule, name_of(capsule)))
