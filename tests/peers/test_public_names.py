"""Released names, signatures and flags keep working. tests/fixtures/public_names.txt pins them.

To pin additions, run `python -m tests.peers.test_public_names`. It never drops a line.
The adapters are among the names, so this needs PyTorch and JAX.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import simparallel as sp
from simparallel import cli
from simparallel.frontend.cell_modes import Modes
from simparallel.frontend.cell_tree import Holder
from simparallel.frontend.lacking import Lacking
from simparallel.planner import Settings
from simparallel.tracing.tensor_methods import TensorMethods

PINNED = Path(__file__).parents[1] / "fixtures" / "public_names.txt"
MODULES = """
simparallel simparallel.amp simparallel.callback simparallel.communication simparallel.context
simparallel.engine simparallel.initializers simparallel.models simparallel.nn simparallel.ops
simparallel.parallel simparallel.compat simparallel.adapters.dtensor simparallel.adapters.jax
simparallel.adapters.mindspore simparallel.testing.strategies simparallel.testing.cases
simparallel.testing.custom
""".split()  # noqa: SIM905

# Users are handed these, and do not make them.
HANDED = re.compile(
    r".*\.(Case|Comm|Injection|Layout|Plan|Report|RuleComparison|Run|ShardedArray|Sharding)"
)
# Attributes that only the package's own rooms use.
INTERNAL = re.compile(
    r".*\.(Parameter\.(load|follows|drawn_per_slice)|(Constant|Initializer)\.(recipe|random)"
    r"|Layout\.(blocks|boxes|groups|indices|parts|ranges|require_fit|selectors|spans|with_dims))"
)


def ours(item):
    return getattr(item, "__module__", "").startswith("simparallel")


def members(module):
    names = dir(module) if module is sp.ops else getattr(module, "__all__", None)
    if names is None:
        names = [
            k for k, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
        ]
    return [(name, getattr(module, name)) for name in sorted(names) if name[0] != "_"]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [
        p.replace(annotation=p.empty) for p in parameters if not re.match("_|self$|cls$", p.name)
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))


def own_attributes(kind):
    """A class's attributes, with those of the parts that it is made of."""
    parts = {sp.Tensor: [TensorMethods], sp.nn.Cell: [Holder, Modes]}.get(kind, [])
    return {name: value for part in (*parts, kind) for name, value in vars(part).items()}


def public_items():
    """(dotted name, object) for every public name, and every attribute that a class adds."""
    for path in MODULES:
        for name, item in members(importlib.import_module(path)):
            yield f"{path}.{name}", item
            if inspect.isclass(item) and ours(item):
                fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
                for key, value in (
                    own_attributes(item) | {field.name: None for field in fields}
                ).items():
                    hidden = key[0] == "_" or isinstance(value, Lacking)
                    if not (hidden or INTERNAL.fullmatch(f"{path}.{name}.{key}")):
                        yield f"{path}.{name}.{key}", getattr(value, "__func__", value)


def describe():
    for name, item in public_items():
        called = (inspect.isclass(item) or inspect.isfunction(item)) and ours(item)
        if HANDED.fullmatch(name) and "parallel.Layout" not in name.partition(".")[2]:
            called = False
        if inspect.isclass(item) and getattr(item, "__init__", None) is sp.ops.Primitive.__init__:
            item = getattr(item, "_operator", item)
        yield name + (signature(item) if called and not _builtin_init(item) else "")
    yield from (f"option {field.name}" for field in dataclasses.fields(Settings))
    for command in pkgutil.iter_modules(cli.__path__):
        if command.name[0] != "_":
            parser = argparse.ArgumentParser()
            importlib.import_module(f"simparallel.cli.{command.name}").configure(parser)
            flags = [flag for action in parser._actions for flag in action.option_strings]
            yield from (f"command {command.name} {flag}" for flag in flags)


def _builtin_init(item):
    return inspect.isclass(item) and issubclass(item, Exception) and not ours(item.__init__)


def test_nothing_pinned_is_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(describe())) == []


def test_everything_public_is_pinned():
    assert sorted(set(describe()) - set(PINNED.read_text().splitlines())) == []


def test_every_public_name_has_a_docstring():
    documentable = inspect.isclass, inspect.isfunction, inspect.ismodule, property.__instancecheck__
    bare = [
        name
        for name, item in public_items()
        if any(kind(item) for kind in documentable) and not inspect.getdoc(item)
    ]
    assert bare == []


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*known, *describe()})))
