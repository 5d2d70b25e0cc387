"""Kernels, by device. A back end is imported only once it is chosen."""

import importlib.util
import logging
import os
from collections.abc import Callable

from lowbit.backends import ascend, cuda
from lowbit.core.errors import LowbitError, format_install_hint
from lowbit.graph.backend import Backend, Precision

logger = logging.getLogger("lowbit")


def choose_device(device: str, backend: str | None) -> str:
    """Resolve `auto`, and log the reason. A requested device that cannot be used is refused before any download."""
    if device == "cuda" or (device == "auto" and backend == "cuda"):
        _find_gpu()
        return "cuda"
    if device == "npu" or (device == "auto" and backend == "ascend"):
        ascend.find_npu()
        return "npu"
    if device != "auto":
        return device
    if backend == "cpu":
        logger.info("Chose device cpu: the back end is cpu")
        return "cpu"
    if cuda.has_driver():
        return _probe_device("cuda", "NVIDIA", _find_gpu)
    if ascend.has_driver():
        return _probe_device("npu", "Ascend", ascend.find_npu)
    logger.info("Chose device cpu: there is no NVIDIA driver or Ascend driver")
    return "cpu"


def _find_gpu() -> str:
    _disable_torch_autoload()
    return cuda.find_gpu()


def _probe_device(device: str, driver: str, find_device: Callable[[], str]) -> str:
    """Return `device` if `find_device` finds one that can be used, and otherwise "cpu"."""
    try:
        logger.info("Chose device %s: found the %s", device, find_device())
    except LowbitError as error:
        logger.warning("Chose device cpu, though there is an %s driver. %s", driver, error)
        return "cpu"
    return device


def require_torch(reason: str) -> None:
    """Raise a `LowbitError` with `reason` if PyTorch is not installed. Call it before `import torch`."""
    if importlib.util.find_spec("torch") is None:
        raise LowbitError(f"{reason} {format_install_hint('torch', 'torch')}")
    _disable_torch_autoload()


def _disable_torch_autoload() -> None:
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")  # a broken torch_npu would fail `import torch`


def get_instruction_set(device: str, backend: str | None) -> str | None:
    """Return the name of the instruction set that the CPU kernels will use, or None for any other back end."""
    if device != "cpu" or backend not in (None, "cpu"):
        return None
    from lowbit.backends.cpu.isa import choose_isa

    return choose_isa().name


def create_backend(
    device: str,
    backend: str | None,
    precision: Precision,
    threads: int,
    weight_bytes: int = 0,
    *,
    graphs: bool = True,
) -> Backend:
    """Return the back end called `backend`, or the default one, for a `device` that `choose_device` returned."""
    if device == "cuda":
        return cuda.open_gpu(backend, precision, threads, weight_bytes, graphs=graphs)
    if device == "npu":
        return ascend.open_npu(backend, precision, threads, weight_bytes)
    if device != "cpu":
        raise LowbitError(f"Device {device!r} is not supported: lowbit runs on 'cpu', 'cuda' or 'npu'.")
    if backend in (None, "cpu"):
        from lowbit.backends.cpu.backend import CpuBackend

        return CpuBackend(precision, threads)
    if backend != "torch":
        raise LowbitError(f"Unknown back end {backend!r}. Choose 'cpu' or 'torch'.")
    require_torch("The torch back end needs PyTorch.")
    from lowbit.backends.torch.backend import TorchBackend

    return TorchBackend(precision, threads)
