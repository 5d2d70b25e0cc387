"""Which device runs, and the error when a GPU cannot."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from lowbit import LLM, LowbitError
from lowbit.backends import choose_device, cuda


def fake_torch(built="13.0", available=True, capability=(9, 0)):
    gpu = SimpleNamespace(
        is_available=lambda: available, get_device_name=lambda: "card", get_device_capability=lambda: capability
    )
    return SimpleNamespace(version=SimpleNamespace(cuda=built), cuda=gpu)


def fake_triton(driver):
    return SimpleNamespace(runtime=SimpleNamespace(driver=driver))


class DriverWithoutCompiler:
    @property
    def active(self):
        raise RuntimeError("Failed to find C compiler.")


@pytest.fixture
def machine(monkeypatch, caplog):
    def install(driver=True, **modules):
        monkeypatch.setattr(cuda, "has_driver", lambda: driver)
        for name, module in (
            {"torch": fake_torch(), "triton": fake_triton(SimpleNamespace(active=1))} | modules
        ).items():
            monkeypatch.setitem(sys.modules, name, module)

    caplog.set_level("INFO", "lowbit")
    return install


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"driver": False}, "NVIDIA driver"),
        ({"torch": None}, "needs torch"),
        ({"triton": None}, "needs triton"),
        ({"torch": fake_torch(built=None)}, "without CUDA"),
        ({"torch": fake_torch(available=False)}, "sees no GPU"),
        ({"torch": fake_torch(capability=(7, 5))}, "capability 7.5"),
        ({"triton": fake_triton(DriverWithoutCompiler())}, "needs a C compiler"),
    ],
)
def test_choose_device_explains_unusable_gpu(machine, caplog, fault, cause):
    machine(**fault)
    with pytest.raises(LowbitError, match=rf"{cause}.*pip install torch triton.*'cuda' extra"):
        choose_device("cuda", None)
    assert choose_device("auto", None) == choose_device("cpu", None) == "cpu"
    [message] = caplog.messages
    assert cause in message


def test_auto_device_prefers_gpu_unless_backend_is_cpu(machine, caplog):
    machine()
    assert (choose_device("auto", None), choose_device("auto", "cpu")) == ("cuda", "cpu")
    assert caplog.messages == ["Chose device cuda: found the card", "Chose device cpu: the back end is cpu"]


def test_choose_device_imports_no_torch_without_driver():
    code = (
        "import sys, lowbit.api.llm; from lowbit.backends import choose_device, cuda; cuda.has_driver = lambda: False;"
        "assert choose_device('auto', None) == 'cpu' and not {'torch', 'triton'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("share", [0, 1.5, float("nan"), "most"])
def test_invalid_gpu_memory_utilization_is_refused(tmp_path, share):
    with pytest.raises(LowbitError, match="gpu_memory_utilization"):
        LLM(tmp_path, gpu_memory_utilization=share)
