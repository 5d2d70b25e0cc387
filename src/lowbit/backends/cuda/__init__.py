"""NVIDIA GPUs: Triton kernels and CUDA graphs, over the PyTorch back end. Importing this package imports neither."""

import ctypes
import importlib
import sys

from lowbit.core.errors import LowbitError, format_install_hint
from lowbit.graph.backend import Backend, Precision

_INSTALL_HINT = format_install_hint("torch triton", "cuda")


def has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def find_gpu() -> str:
    """The name of the first visible GPU. The error says why it cannot be used."""
    if not has_driver():
        raise LowbitError(f"No NVIDIA driver is installed. Use device 'cpu', or install the driver. {_INSTALL_HINT}")
    for package in ("torch", "triton"):
        try:
            importlib.import_module(package)
        except Exception as error:  # a broken install raises errors of several kinds
            raise LowbitError(f"A GPU needs {package}, which cannot be imported ({error}). {_INSTALL_HINT}") from error
    import torch

    if torch.version.cuda is None:
        raise LowbitError(f"This PyTorch is built without CUDA. Uninstall it. {_INSTALL_HINT}")
    if not torch.cuda.is_available():
        raise LowbitError(
            f"PyTorch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda} or "
            f"later. To install another PyTorch, uninstall this one. {_INSTALL_HINT}"
        )
    name, (major, minor) = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if major < 8:
        raise LowbitError(
            f"The {name} has compute capability {major}.{minor}, and lowbit needs 8.0 (Ampere) or later. "
            f"Use device 'cpu', or a machine with a newer GPU. {_INSTALL_HINT}"
        )
    import triton

    try:
        _ = triton.runtime.driver.active  # its first use compiles C
    except Exception as error:
        raise LowbitError(
            f"Triton cannot use the {name} ({error}). It needs a C compiler and Python's headers, such as Debian's "
            f"gcc and python3-dev. Install them. {_INSTALL_HINT}"
        ) from error
    return name


def get_total_memory() -> int:
    """Return the bytes of the first visible GPU."""
    import torch

    return int(torch.cuda.get_device_properties(0).total_memory)  # unlike `mem_get_info`, this creates no context


def open_gpu(backend: str | None, precision: Precision, threads: int, weight_bytes: int, *, graphs: bool) -> Backend:
    if backend not in (None, "cuda", "torch"):
        raise LowbitError(f"Back end {backend!r} does not run on device 'cuda'. Leave it out, or choose 'torch'.")
    if precision.int8_cache:
        raise LowbitError("Device 'cuda' has no int8 cache. Leave kv_cache_dtype out.")
    name = find_gpu()
    import torch

    from lowbit.backends.cuda.backend import CudaBackend
    from lowbit.backends.cuda.cuda_graphs import record_graphs
    from lowbit.backends.cuda.target import Target
    from lowbit.backends.torch.backend import TorchBackend

    if weight_bytes > (free := torch.cuda.mem_get_info()[0]):
        raise LowbitError(
            f"The model needs {weight_bytes / 1e9:.1f} GB, and the {name} has {free / 1e9:.1f} GB free. "
            "Free some, or use a smaller or quantized model (-q w4a16), or device 'cpu'."
        )
    device = torch.device("cuda", torch.cuda.current_device())
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    target = Target(name, device, torch.cuda.get_device_capability(), processors)
    if precision.reference or backend == "torch":
        return TorchBackend(precision, threads, str(device), torch.cuda)
    return CudaBackend(precision, threads, target, torch.cuda, record_graphs if graphs else None)
