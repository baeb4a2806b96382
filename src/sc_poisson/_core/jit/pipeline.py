"""Numba's compiler pipeline without its redundant passes.

Numba optimises each function and generates its machine code, and repeats both for every caller that it is linked
into. Only kernels are ever executed, so all other functions stop at unoptimised LLVM code.
"""

import gc
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding as llvm
from numba.core import codegen, compiler, typed_passes, untyped_passes

# No kernel has a closure or an array expression.
SKIPPED_PASSES = (untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites)
OPERATORS = [
    getattr(operator, name)
    for name in ("getitem", "setitem", "add", "iadd", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq")
]


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        # No other module calls these copies, so LLVM may drop the many arguments that each does not read.
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"
        # One run of the passes is sufficient, and loops here are too short to gain from being unrolled.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _LinkOnlyLibrary(_KernelLibrary):
    _shared_module: Any

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        if self._shared_module is None:  # Numba would copy it first
            self._shared_module = self._final_module
            for function in self._final_module.functions:
                if not function.is_declaration and function.linkage.name == "external":
                    function.linkage = "linkonce_odr"
        return self._shared_module


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Compilation creates millions of objects, and cycle detection would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _cache_operator_types(context: Any) -> Iterator[None]:
    """Numba queries dozens of overloads for the return type of each operator, even for repeated argument types."""
    operator_types = [
        operator_type
        for operator_type in map(context.resolve_value_type, OPERATORS)
        if "get_call_type" not in vars(operator_type)
    ]
    for operator_type in operator_types:
        operator_type.get_call_type = lambda _, arguments, keywords, operator_type=operator_type: _resolve_call_type(
            operator_type, context, *arguments
        )
    try:
        yield
    finally:
        for operator_type in operator_types:
            del operator_type.get_call_type


@cache
def _resolve_call_type(operator_type: Any, context: Any, *arguments: Any) -> Any:
    return type(operator_type).get_call_type(operator_type, context, arguments, {})


class KernelCompiler(compiler.Compiler):
    """For functions that Python calls."""

    library: Any = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        """Return the passes over Numba's intermediate representation."""
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in SKIPPED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, func: Any) -> Any:
        """Compile a function."""
        self.state.library = self.library(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        with _disable_garbage_collection(), _cache_operator_types(self.state.typingctx):
            return super().compile_extra(func)


class InternalCompiler(KernelCompiler):
    """For functions that only compiled code calls."""

    library = _LinkOnlyLibrary

    def compile_extra(self, func: Any) -> Any:
        """Compile a function. Numba uses its entry point only as a key, so any unique built-in method is valid."""
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=lambda *_: object().__dir__)
        return super().compile_extra(func)
