"""The cache of compiled kernels, and the choice of instruction set. Each start is a separate process."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lowbit
from lowbit.backends.cpu.compiler.sources import _read_imported_names, find_imported_sources
from lowbit.backends.cpu.isa import ISAS, choose_isa, list_supported_isas
from lowbit.core.errors import LowbitError

_PROGRAM = """
import numpy as np
from lowbit.backends.cpu.backend import CpuBackend
from lowbit.core.batch import EncoderBatch
from lowbit.core.weight import TensorRef
from lowbit.graph.backend import Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import Input, Norm

backend = CpuBackend(Precision(reference=True), threads=2)
gain = TensorRef("gain", (4,), 32, lambda: np.ones(4))
encoder = backend.load_encoder(ModelGraph({"y": Norm(Input("x", 4), "rms", gain, 0.0)}))
steps = encoder(EncoderBatch({"x": np.float32([[3, 4, 0, 0]])}, {}))
try:
    while True:
        next(steps)
except StopIteration as stop:
    print(*(f"{value:.2f}" for value in stop.value[0]))
"""


def start_program(cache):
    environment = os.environ | {"LOWBIT_CACHE_DIR": str(cache)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", _PROGRAM], env=environment, text=True, **pipes)


def read_stderr(process):
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output.strip()) == (0, "1.20 1.60 0.00 0.00"), errors
    return errors


def test_kernel_cache_compiles_only_missing_or_corrupt_kernels(tmp_path):
    concurrent = [start_program(tmp_path), start_program(tmp_path)]
    assert "Compiling kernels" in "".join(map(read_stderr, concurrent))
    assert read_stderr(start_program(tmp_path)) == ""
    truncated, corrupted = sorted(tmp_path.iterdir())
    truncated.write_bytes(truncated.read_bytes()[:200])
    corrupted.write_bytes(corrupted.read_bytes()[:100] + bytes(50) + corrupted.read_bytes()[150:-1] + b"x")
    assert "Compiling kernels" in read_stderr(start_program(tmp_path))
    assert read_stderr(start_program(tmp_path)) == ""


def test_unwritable_cache_is_reported_once(tmp_path):
    (tmp_path / "file").touch()
    assert read_stderr(start_program(tmp_path / "file" / "cache")).count("Set LOWBIT_CACHE_DIR") == 1


def test_environment_variable_caps_instruction_set(monkeypatch):
    for isa in list_supported_isas():
        monkeypatch.setenv("LOWBIT_ISA", isa.name)
        assert choose_isa() == isa
    monkeypatch.setenv("LOWBIT_ISA", ISAS[-1].name)
    assert choose_isa() == list_supported_isas()[-1]
    monkeypatch.setenv("LOWBIT_ISA", "avx3")
    with pytest.raises(LowbitError, match=r"'avx3'.*avx2"):
        choose_isa()


def test_find_imported_sources_follows_every_kind_of_import(tmp_path):
    sources = {
        "root.py": "import numpy\nimport pkg.plain\nfrom pkg.sub import (\n    module,\n)\n",
        "plain.py": "def load():\n    from pkg.lazy import VALUE\n",
        "lazy.py": "import os, pkg.root as root\nVALUE = 1\n",
        "sub/__init__.py": "",
        "sub/module.py": "from ..relative import VALUE\n",
        "relative.py": "VALUE = 2\n",
        "unused.py": "",
    }
    package = tmp_path / "pkg"
    (package / "sub").mkdir(parents=True)
    for name, text in sources.items():
        (package / name).write_text(text)
    expected = sorted(package / name for name in sources if name != "unused.py")
    assert find_imported_sources([package / "root.py"], package) == expected


def test_import_scan_finds_every_import_that_python_parses():
    package = Path(lowbit.__file__).parent
    for source in package.rglob("*.py"):
        expected = set()
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                expected |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                expected |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        assert expected <= set(_read_imported_names(source, package)), source


def test_kernel_cache_key_depends_on_imported_modules_only(tmp_path):
    package = shutil.copytree(Path(lowbit.__file__).parent, tmp_path / "lowbit")
    program = "from lowbit.backends.cpu.compiler import object_cache; print(object_cache._compute_sources_digest())"

    def compute_digest_after_editing(name):
        (package / name).parent.mkdir(exist_ok=True)
        with (package / name).open("a") as source:
            source.write("# edited\n")
        return subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(tmp_path)})

    names = (
        "cli/commands/chat.py",
        "core/arrays.py",
        "backends/cpu/isa.py",
        "backends/cpu/compiler/dots.py",
        "backends/cpu/kernels/nested/new.py",
    )
    digests = [compute_digest_after_editing(name) for name in names]
    assert len(set(digests)) == len(names)
    assert compute_digest_after_editing("cli/commands/chat.py") == digests[-1]
