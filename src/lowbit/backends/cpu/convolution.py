"""Recording a causal convolution and the update of its state."""

from dataclasses import replace

import numpy as np

from lowbit.backends.cpu.kernels.convolution import convolve_rows, update_state
from lowbit.backends.cpu.kernels.rows import Rows
from lowbit.backends.cpu.packed_weights import Packer
from lowbit.backends.cpu.step import DecoderStep
from lowbit.backends.cpu.tensor import Tensor
from lowbit.graph.ops import CausalConv


class ConvolutionLayer:
    def __init__(self, packer: Packer, op: CausalConv) -> None:
        taps = op.weight.load_tensor().reshape(op.size, -1).T[::-1]
        self._state_length = len(taps) - 1
        self._parameters = packer.allocate(taps.size + op.size, np.float32).reshape(-1, op.size)
        self._parameters[:-1] = taps
        if op.bias:
            self._parameters[-1] = op.bias.load_tensor()

    def __call__(self, step: DecoderStep, x: Tensor) -> Tensor:
        state = step.allocate_state(self._state_length, x.num_columns)
        out = x.allocate_like(x.num_columns)
        x.commands.add_kernel(
            convolve_rows, x.row_tasks, x.rows, Rows.from_array(self._parameters), state, step.positions, out.rows
        )
        x.commands.add_kernel(update_state, x.row_tasks._replace(units=step.sequence_count), x.rows, state)
        gains = np.linalg.norm(self._parameters[:-1], axis=0)
        return replace(out, magnitudes=None if x.magnitudes is None else x.magnitudes * gains)
