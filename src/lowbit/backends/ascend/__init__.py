"""Huawei's Ascend NPUs: `torch_npu` operators, over the PyTorch back end. Importing this package imports neither."""

from pathlib import Path

from lowbit.core.errors import LowbitError
from lowbit.graph.backend import Backend, Precision

DRIVER = Path("/dev/davinci_manager")
_INSTALL_HINT = (
    "Install Huawei's driver and CANN, and source set_env.sh. Then install PyTorch's CPU build, since torch_npu does "
    "not import beside a CUDA build (see docs/ascend.md), and run in lowbit's directory: pip install '.[ascend]'"
)


def has_driver() -> bool:
    return DRIVER.exists()


def find_npu() -> str:
    """Return the name of the first visible NPU, or raise a `LowbitError` that says why it cannot be used."""
    try:
        import torch_npu
    except Exception as error:  # without CANN, or beside the wrong torch, it raises errors of several kinds
        raise LowbitError(
            f"Device 'npu' needs torch_npu, which cannot be imported ({error}). {_INSTALL_HINT}"
        ) from error
    if not torch_npu.npu.is_available():
        raise LowbitError(
            f"No Ascend device is visible. Check npu-smi info and ASCEND_RT_VISIBLE_DEVICES. {_INSTALL_HINT}"
        )
    name: str = torch_npu.npu.get_device_name()
    if not torch_npu.npu.is_bf16_supported():
        raise LowbitError(f"The {name} has no bfloat16. Use device 'cpu', or an Atlas A2 or A3 device. {_INSTALL_HINT}")
    return name


def open_npu(backend: str | None, precision: Precision, threads: int, weight_bytes: int = 0) -> Backend:
    if backend not in (None, "ascend", "torch"):
        raise LowbitError(f"Back end {backend!r} does not run on device 'npu'. Leave it out, or choose 'torch'.")
    if precision.int8_cache:
        raise LowbitError("Device 'npu' has no int8 cache. Leave kv_cache_dtype out.")
    name = find_npu()
    import torch_npu

    from lowbit.backends.ascend.backend import AscendBackend

    if weight_bytes > (free_bytes := torch_npu.npu.mem_get_info()[0]):
        raise LowbitError(
            f"The {name} has {free_bytes / 1e9:.1f} GB free, too little for weights of {weight_bytes / 1e9:.1f} GB. "
            "Choose an idle device with ASCEND_RT_VISIBLE_DEVICES, or a smaller or quantized model."
        )
    return AscendBackend(precision, threads, eager=backend == "torch")
