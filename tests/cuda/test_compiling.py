"""The interpreter accepts code that the compiler does not, so every kernel is also compiled, which needs no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {
    *("matmul", "dequantize", "prepare_inputs", "add_and_norm", "apply_gate", "embed_tokens"),
    *("compute_rotations", "rotate_and_cache", "attend", "merge_splits", "convolve"),
    *("route_tokens", "group_pairs", "summarize_chunks", "choose_tokens"),
}


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_kernels_compile_without_inner_loop_spills(arch):
    command = [sys.executable, "-m", "tests.cuda.compile_all", str(arch)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert set(result.stdout.split()) == KERNELS
