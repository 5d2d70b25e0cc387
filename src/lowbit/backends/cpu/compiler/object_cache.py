"""From a kernel and its argument types to the address of machine code, through a cache on disk.

Numba generates the LLVM module, which is compiled here for the chosen instruction set. Numba's own cache would miss
edits to imported modules, could serve only one instruction set to a process, and is slow to open.
"""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from lowbit.backends.cpu.compiler.language import F32, I8, I32, I64, Ir
from lowbit.backends.cpu.compiler.pointers import PointerType
from lowbit.backends.cpu.compiler.sources import find_imported_sources
from lowbit.backends.cpu.compiler.translation import link, translate
from lowbit.backends.cpu.isa import Isa
from lowbit.core.errors import LowbitError

logger = logging.getLogger("lowbit")

ArgumentType = Any
"""An argument's type: `int`, `float`, a constant's value, a pointer's dtype name, or a named tuple of these."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_has_logged_compilation = threading.Event()
_unwritable_directories: dict[Path, str] = {}
"""The cause of the failure, for each directory to which a kernel could not be written."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("LOWBIT_CACHE_DIR") or platformdirs.user_cache_dir("lowbit"))


def require_writable_cache() -> None:
    """Raise if a kernel could not be cached. Only a caller whose purpose is to fill the cache needs this."""
    directory = get_cache_directory()
    if reason := _unwritable_directories.get(directory):
        raise LowbitError(f"Kernels cannot be cached in {directory}: {reason}. Set LOWBIT_CACHE_DIR.")


@functools.cache
def load_entry_point(kernel: Any, kinds: tuple[ArgumentType, ...], isa: Isa) -> int:
    """Return the address of `void entry(int64 *arguments, int64 first, int64 last, void *scratch)`."""
    key = hashlib.sha256(repr((_compute_sources_digest(), kernel.__name__, kinds, isa)).encode()).hexdigest()
    name = f"{kernel.__name__}_{isa.name}_{key[:24]}"
    path = get_cache_directory() / f"{name}.kernel"
    with global_compiler_lock:
        code = _read_cached(path)
        if code is None:
            if not _has_logged_compilation.is_set():
                _has_logged_compilation.set()
                logger.warning("Compiling kernels. They are cached in %s for later starts.", path.parent)
            code = _compile(kernel, kinds, isa, name)
            _write_cached(path, code)
        engine = _get_engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return int(engine.get_function_address(name))


@functools.cache
def _compute_sources_digest() -> str:
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__} {llvm.get_process_triple()}".encode())
    kernels = (Path(__file__).parents[1] / "kernels").rglob("*.py")
    for source in find_imported_sources([Path(__file__), *kernels], package=Path(__file__).parents[3]):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _read_cached(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write_cached(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            temporary_path.write_bytes(hashlib.sha256(code).digest() + code)
            temporary_path.replace(path)
    except OSError as error:
        directory = path.parent
        reason = error.strerror or str(error)
        if directory not in _unwritable_directories:
            logger.warning("Cannot write to %s (%s), so every start compiles. Set LOWBIT_CACHE_DIR.", directory, reason)
        _unwritable_directories[directory] = reason


def _create_target_machine(cpu: str = "", features: tuple[str, ...] = ()) -> Ir:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, ",".join(f"+{name}" for name in features), opt=3, jit=True)


@functools.cache
def _get_engine() -> Ir:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())


def _compile(kernel: Any, kinds: tuple[ArgumentType, ...], isa: Isa, name: str) -> bytes:
    signature = tuple(_get_numba_type(kind, isa) for kind in (int, int, "uint8", *kinds))
    result = translate(kernel.function, signature)
    module = llvm.parse_assembly(_generate_entry_point(name, result.fndesc.llvm_func_name, kinds))
    link(result, module)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    machine = _create_target_machine(isa.cpu, isa.features)
    module.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _get_numba_type(kind: ArgumentType, isa: Isa) -> Ir:
    if isinstance(kind, tuple):
        return types.NamedTuple([_get_numba_type(member, isa) for member in kind], type(kind))
    if isinstance(kind, str):
        return PointerType(kind, isa)
    return {int: types.int64, float: types.float32}.get(kind) or types.literal(kind)


def flatten_arguments(values: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the members of nested tuples in order, which is how Numba passes them."""
    for value in values:
        yield from flatten_arguments(value) if isinstance(value, tuple) else [value]


def _generate_entry_point(name: str, kernel: str, kinds: tuple[ArgumentType, ...]) -> str:
    """Return the IR of a function that reads the arguments and calls `kernel` by Numba's calling convention."""
    module = ir.Module()
    address = I8.as_pointer()
    module.triple = llvm.get_process_triple()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, I64, address]), name)
    entry.attributes.alignstack = 64  # otherwise a spilled vector may straddle two cache lines, or two pages
    entry.attributes.add("nounwind")  # llvmlite prints `alignstack` only beside another attribute
    b = ir.IRBuilder(entry.append_basic_block())
    values = [b.alloca(address), b.alloca(address), *entry.args[1:]]  # for a result and an exception, both unused
    for index, kind in enumerate(flatten_arguments(kinds)):
        word = b.load(b.gep(entry.args[0], [I64(index)]))
        if kind is float:
            values.append(b.bitcast(b.trunc(word, I32), F32))
        else:
            values.append(b.inttoptr(word, address) if isinstance(kind, str) else word if kind is int else I64(kind))
    b.call(ir.Function(module, ir.FunctionType(I32, [value.type for value in values]), kernel), values)
    b.ret_void()
    return str(module)
