import logging
import os
import subprocess
import sys

import pytest

from lowbit import LowbitError
from lowbit.backends import ascend, choose_device, create_backend, cuda
from lowbit.graph.backend import Precision
from tests.ascend import stand_in


@pytest.mark.parametrize(
    ("failing_check", "cause"), [("is_available", "No Ascend"), ("is_bf16_supported", "no bfloat16")]
)
def test_choose_device_rejects_absent_or_old_npu(monkeypatch, caplog, failing_check, cause):
    monkeypatch.setattr(stand_in.npu, failing_check, lambda: False)
    with pytest.raises(LowbitError, match=rf"{cause}.*pip install '\.\[ascend\]'"):
        choose_device("npu", None)
    monkeypatch.setattr(ascend, "has_driver", lambda: True)
    monkeypatch.setattr(cuda, "has_driver", lambda: False)
    with caplog.at_level(logging.INFO, "lowbit"):
        assert choose_device("auto", None) == "cpu"
    assert cause in caplog.text


@pytest.mark.parametrize("error_type", ["ModuleNotFoundError", "OSError", "RuntimeError"])
def test_choose_device_explains_broken_torch_npu(monkeypatch, tmp_path, error_type):
    (tmp_path / "torch_npu.py").write_text(f"raise {error_type}('libhccl.so')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu")
    with pytest.raises(LowbitError, match=r"libhccl\.so.*CPU build.*pip install '\.\[ascend\]'"):
        choose_device("npu", None)


def test_cpu_device_ignores_broken_torch_npu(tmp_path):
    """`import torch` loads such plug-ins unless it is told not to."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    (info := tmp_path / "torch_npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    program = "from lowbit.backends import *; create_backend('cpu', 'torch', Precision(False), 1)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(
    ("backend", "int8_cache", "weight_bytes", "cause"),
    [("cpu", False, 0, "does not run on"), (None, True, 0, "kv_cache_dtype"), (None, False, 10**10, r"10\.0 GB")],
)
def test_create_backend_refuses_unsupported_settings(backend, int8_cache, weight_bytes, cause):
    with pytest.raises(LowbitError, match=cause):
        create_backend("npu", backend, Precision(False, int8_cache=int8_cache), 1, weight_bytes)
