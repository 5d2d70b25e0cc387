"""`Backend` on an Ascend NPU."""

from typing import override

import torch
import torch_npu

from lowbit.backends.ascend.compiler import EagerCompiler, OperatorCompiler
from lowbit.backends.torch.backend import TorchBackend
from lowbit.backends.torch.compiler import GraphCompiler
from lowbit.graph.backend import Communicator, Precision


class AscendBackend(TorchBackend):
    """With `eager`, or with the reference precision, it uses none of `torch_npu`'s own operators."""

    def __init__(self, precision: Precision, threads: int, *, eager: bool = False) -> None:
        device = torch.empty(0).npu().device  # type: ignore[attr-defined]
        super().__init__(precision, threads, str(device), torch_npu.npu)
        self._is_eager = eager or precision.reference

    @override
    def create_compiler(self, communicator: Communicator | None) -> GraphCompiler:
        compiler_class = EagerCompiler if self._is_eager else OperatorCompiler
        return compiler_class(self.precision, self.device, communicator)

    @override
    def describe_kernels(self) -> str:
        name = torch_npu.npu.get_device_name()
        if self._is_eager:
            return f"{name}, {super().describe_kernels()}"
        return f"{name}, torch_npu operators in 16 bits with declared input rounding, 16-bit cache"
