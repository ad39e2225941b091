"""Numba's pipeline, without the work that kernels do not need.

Numba optimises every function three times to prune reference counts, which kernels lack, and makes
machine code of each helper, which is only ever inlined. Leaving that out, and LLVM's unrolling,
compiles a kernel about three times as fast.

It builds on private parts of Numba, which is why setup.cfg has bounds on it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding
from numba.core import compiler, config, typed_passes, types, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

# With NUMBA_BOUNDSCHECK or NUMBA_DISABLE_JIT, kernels index arrays where they would use pointers.
CHECKED = bool(config.BOUNDSCHECK or config.DISABLE_JIT)
# What LLVM may do with arithmetic. The flags that assume no NaN or infinity are never on.
Freedom = tuple[str, ...]
EXACT, FUSED, REORDERED = (), ("contract",), ("contract", "reassoc")

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.DeadBranchPrune,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Inlined(JITCodeLibrary):
    """The code of a helper. It is optimised as part of each kernel that links it."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Nothing, until it is inlined."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiled(_Inlined):
    """The code of a kernel, with its helpers."""

    _finalize_final_module = JITCodeLibrary._finalize_final_module

    def _optimize_final_module(self) -> None:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = True
        tuning.loop_unrolling = tuning.loop_interleaving = tuning.slp_vectorization = False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)

    def _get_module_for_linking(self) -> Any:
        """Its functions' names alone, because no kernel calls another.

        The cache stores this beside the machine code. The real code would double the time to load.
        """
        names = [x.name for x in self._final_module.functions if not x.is_declaration]
        return binding.parse_assembly(
            "".join([f'define void @"{x}"() {{ret void}}' for x in names])
        )


class Pipeline(compiler.CompilerBase):
    """The `pipeline_class` of kernels."""

    def define_pipelines(self) -> list[Any]:
        state = self.state
        kind = _Inlined if state.flags.no_compile else _Compiled
        state.library = kind(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        manager = PassManager("kernel")
        for step in _PASSES:
            manager.add_pass(step)
        manager.finalize()
        return [manager]


def options(freedom: Freedom) -> dict[str, Any]:
    return {
        "fastmath": set(freedom),
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        # Kernels allocate nothing. They need reference counts only where a helper returns a slice.
        "_nrt": CHECKED,
    }


def inline(called: Any, choose: Callable[..., Any], freedom: Freedom) -> None:
    """Where a kernel calls `called`, compile `choose(*the arguments' types)` into it."""

    class Typing(AbstractTemplate):
        key = called

        def generic(self, arguments: Any, keywords: Any) -> Any:
            plain = [types.unliteral(kind) for kind in arguments]
            return lowered(choose(*plain), tuple(plain), freedom).signature

    infer_global(called, types.Function(Typing))

    @lower_builtin(called, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = lowered(choose(*signature.args), signature.args, freedom)
        return call(context, builder, code, arguments)


@cache
def lowered(function: Callable[..., Any], arguments: tuple[Any, ...], freedom: Freedom) -> Any:
    """A function's code for arguments of these types, which `call` takes."""
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), options(freedom))
    flags.no_compile = flags.no_cpython_wrapper = flags.forceinline = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(
        *contexts, function, arguments, None, flags, {}, pipeline_class=Pipeline
    )


def call(context: Any, builder: Any, code: Any, arguments: Any) -> Any:
    context.add_linking_libs([code.library])
    return context.call_internal(builder, code.fndesc, code.signature, arguments)
