"""What the kernels need to know of the device, and how they are launched on it."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from lowbit.core.arrays import Array
from lowbit.core.machine import count_usable_cores

_SHARED_MEMORY_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
_compiles_only = ContextVar("compiles_only", default=False)


@dataclass(frozen=True)
class Target:
    name: str
    device: torch.device
    capability: tuple[int, int]
    processors: int
    dtype: torch.dtype = torch.bfloat16
    """Of activations and the cache."""

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def shared_memory_bytes(self) -> int:
        """The limit for one program."""
        return _SHARED_MEMORY_KIB.get(self.capability, 99) << 10

    @property
    def chains_launches(self) -> bool:
        return self.capability >= (9, 0) and not triton.knobs.runtime.interpret

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def stage(self, array: Array) -> torch.Tensor:
        """Return a page-locked host copy. A transfer from pageable memory could wait for the running step."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor.pin_memory() if self.device.type == "cuda" else tensor.clone()

    def send(self, array: Array) -> torch.Tensor:
        """Copy `array` to the device without waiting."""
        return self.stage(array).to(self.device, non_blocking=True)

    def mark_progress(self) -> Callable[[], object]:
        """Return a function that waits until the device has done the work that is queued now."""
        if self.device.type != "cuda":
            return lambda: None
        event: torch.cuda.Event = torch.cuda.current_stream(self.device).record_event()
        return event.synchronize

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **keywords: object) -> None:
        if all(grid):
            chained = self.chains_launches
            kernel.run(
                *arguments, grid=grid, warmup=_compiles_only.get(), CHAINED=chained, launch_pdl=chained,
                enable_fp_fusion=True, **keywords,
            )  # fmt: skip

    def bind[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        """Triton launches on its thread's current device, and a new thread starts on the first."""
        index = -1 if self.device.index is None else self.device.index  # -1 changes nothing

        def bound(*arguments: P.args, **keywords: P.kwargs) -> R:
            with torch.cuda.device(index):
                return function(*arguments, **keywords)

        return bound


@contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Within this context, a launch only compiles its kernel, on a thread pool. Its outputs stay unwritten."""
    token = _compiles_only.set(True)
    try:
        with ThreadPoolExecutor(count_usable_cores()) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _compiles_only.reset(token)
