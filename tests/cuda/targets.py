"""The GPU if there is one, and otherwise the interpreter."""

from dataclasses import replace

import torch

from lowbit.backends.cuda.backend import CudaBackend
from lowbit.backends.cuda.target import Target

# The interpreter has no arithmetic on bfloat16.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
AMPERE = Target("test", DEVICE, (8, 0), processors=4, dtype=torch.float16)
HOPPER = replace(AMPERE, capability=torch.cuda.get_device_capability() if DEVICE.type == "cuda" else (9, 0))


def kernel_backend(precision, target=HOPPER, allocator=None, record=None):
    return CudaBackend(precision, 1, target, allocator, record)


class ScriptedAllocator:
    """`torch.cuda`'s memory calls, over a count of bytes."""

    def __init__(self, total, allocated=0, others=0):
        self.total, self.allocated, self.others = total, allocated, others
        self.cached = self.peak = 0

    def allocate(self, size):
        if self.allocated + self.others + size > self.total:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.allocated, self.cached = self.allocated + size, max(self.cached - size, 0)
        self.peak = max(self.peak, self.memory_reserved())

    def free(self, size):
        self.allocated, self.cached = self.allocated - size, self.cached + size

    def borrow(self, size):
        self.allocate(size)
        self.free(size)

    def mem_get_info(self):
        return self.total - self.others - self.memory_reserved(), self.total

    def memory_reserved(self):
        return self.allocated + self.cached

    def max_memory_reserved(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = self.memory_reserved()

    def empty_cache(self):
        self.cached = 0
