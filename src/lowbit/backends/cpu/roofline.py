"""The minimum time of a step, from the machine's measured memory bandwidth and arithmetic throughput."""

import time
from typing import Any

import numpy as np

from lowbit.backends.cpu.command_buffer import CommandBuffer, Count, Specialized, Tasks
from lowbit.backends.cpu.compiler.tiles import LANES
from lowbit.backends.cpu.kernels.packing import PANEL_SIZE
from lowbit.backends.cpu.kernels.probes import STEPS, multiply_floats, multiply_integers, read_memory
from lowbit.backends.cpu.step import DecoderStep
from lowbit.backends.cpu.thread_pool import ThreadPool
from lowbit.core.machine import get_available_memory, reserve_memory

_READ_BYTES = 1 << 30
_TASK_BYTES = 1 << 16
_MULTIPLY_TASKS = 20_000  # for each thread


class Roofline:
    def __init__(self, pool: ThreadPool, step: DecoderStep, token_bytes: float) -> None:
        self._pool = pool
        self._step = step
        self._token_bytes = token_bytes
        self.bytes_per_second = 0.0
        self.products_per_second = dict.fromkeys({cost.bits for cost in step.commands.matmul_costs}, 0.0)
        """Multiply-adds, by `MatmulCost.bits`."""

    def measure(self) -> None:
        """Measure the machine again, and keep the highest rates so far."""
        num_tasks = min(_READ_BYTES, get_available_memory() // 2) // _TASK_BYTES
        words = reserve_memory(num_tasks * _TASK_BYTES).view(np.int32)
        words[:] = 1
        seconds = self._time_kernel(read_memory, num_tasks, words, _TASK_BYTES // 4)
        self.bytes_per_second = max(self.bytes_per_second, words.nbytes / seconds)

        num_tasks = _MULTIPLY_TASKS * self._pool.num_threads
        rows, columns = self._step.commands.isa.linear_tile
        operands = words[: (STEPS + 1) * PANEL_SIZE]
        tile = Specialized(rows), Specialized(columns)
        for bits, max_rate in self.products_per_second.items():
            if bits in (4, 8):
                seconds = (
                    self._time_kernel(multiply_integers, num_tasks, operands, *tile, Specialized(bits)) * bits / 32
                )
            else:
                operands[:] = 0
                floats = operands if bits else operands.view(np.float32)
                seconds = self._time_kernel(multiply_floats, num_tasks, floats, *tile) / (2 if bits else 1)
            self.products_per_second[bits] = max(max_rate, num_tasks * STEPS * rows * columns * LANES / seconds)

    def estimate_step_bytes(self, num_tokens: int, num_logit_rows: int, num_cached_tokens: int) -> float:
        """Return the bytes that a step reads: its weights, if experts are chosen uniformly, and its cache."""
        counts = {self._step.token_count: num_tokens, self._step.logit_count: num_logit_rows}
        weights = sum(
            cost.stored_bytes * (1 - (1 - cost.weight_fraction) ** counts[cost.token_count])
            for cost in self._step.commands.matmul_costs
        )
        return weights + num_cached_tokens * self._token_bytes

    def estimate_step_seconds(self, num_tokens: int, num_logit_rows: int, num_cached_tokens: int) -> dict[str, float]:
        """Return the time that each limit allows. Attention's arithmetic is not counted."""
        counts = {self._step.token_count: num_tokens, self._step.logit_count: num_logit_rows}
        matmul_costs = self._step.commands.matmul_costs
        rates = self.products_per_second
        return {
            "memory": self.estimate_step_bytes(num_tokens, num_logit_rows, num_cached_tokens) / self.bytes_per_second,
            "arithmetic": sum(
                counts[cost.token_count] * cost.num_weights * cost.weight_fraction / rates[cost.bits]
                for cost in matmul_costs
            ),
        }

    def _time_kernel(self, kernel: Any, num_tasks: int, *arguments: Any) -> float:
        commands = CommandBuffer(self._step.commands.isa)
        commands.add_kernel(kernel, Tasks(Count.from_value(num_tasks), max_claim=256), *arguments)
        command_table = commands.finish()
        times = []
        for _ in range(5):
            start = time.perf_counter()
            self._pool.run(command_table)
            times.append(time.perf_counter() - start)
        return min(times)
