"""Numba's front end only: from a Python function and its argument types to LLVM modules.

`njit` would go on to optimize each function and make machine code for the host CPU. That doubles the time, unrolls
loops that fill the registers already, and fails on instructions that LLVM does not know the CPU to have.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import binding as llvm

from lowbit.core.errors import LowbitError

_TESTED_NUMBA_VERSION = "0.68"


@contextmanager
def _explain_numba_changes() -> Iterator[None]:
    """Convert failures of Numba's internal interfaces, which any release may change, to a `LowbitError`."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if numba.__version__.startswith(f"{_TESTED_NUMBA_VERSION}."):
            raise
        raise LowbitError(
            f"The CPU kernels cannot be compiled with Numba {numba.__version__} ({error}). "
            f"Upgrade lowbit, or run: pip install 'numba=={_TESTED_NUMBA_VERSION}.*'"
        ) from error


with _explain_numba_changes():
    from numba.core import compiler
    from numba.core.codegen import AOTCodeLibrary
    from numba.core.registry import cpu_target


class _Library(AOTCodeLibrary):  # type: ignore[misc]
    """A function's modules as text, and the libraries of its callees."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: list[str] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: Any) -> None:
        self.modules.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        self._finalized = True


@functools.cache
@_explain_numba_changes()
def translate(function: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Return Numba's `CompileResult`, with no machine code."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, signature, None, flags, {}, _Library(function.__name__))


@_explain_numba_changes()
def link(result: Any, module: Any) -> None:
    """Add a translated function, and all that it calls, to a parsed LLVM `module`."""
    libraries = [result.library]
    for library in libraries:
        has_module_text = isinstance(library, _Library)  # Numba has some functions of its own, such as `max`
        for text in library.modules if has_module_text else [library.get_llvm_str()]:
            module.link_in(llvm.parse_assembly(text))
        libraries += [
            callee for callee in dict.fromkeys(library.callees if has_module_text else ()) if callee not in libraries
        ]
