"""Estimates of a plan's memory, disk space and time, from its shapes."""

import math
from dataclasses import dataclass

from lowbit.analysis.memory import estimate_cache_layout
from lowbit.api.settings import Settings
from lowbit.core.machine import get_available_memory
from lowbit.graph.ops import Experts
from lowbit.quantizer.plan import Plan

GENERATION_BATCH_SIZE = 32
"""The count of calibration windows that the model generates together."""

_PROCESS_BYTES = 150e6
_TORCH_BYTES = 350e6
# The throughput of one core.
_ROUNDED_WEIGHTS_PER_SECOND = 3e8
_OPERATIONS_PER_SECOND = 1.5e11


@dataclass(frozen=True)
class Costs:
    """The field names are JSON keys."""

    memory_bytes: int
    output_bytes: int
    disk_bytes: int
    """The output, and the temporary files at their largest."""
    seconds: int
    """On a CPU, within a factor of about three."""


def get_cache_budget(plan: Plan) -> int:
    """Return the maximum bytes of the cache while the model generates calibration text."""
    return max(get_available_memory() - _estimate_int8_bytes(plan), 2) // 2


def estimate_generation_bytes(plan: Plan) -> int:
    """Return the memory in which the model generates calibration text: its weights at 8 bits, and its cache."""
    cache = estimate_cache_layout(plan.graphs.decoder)
    window_bytes = cache.count_sequence_bytes(plan.sequence_length, Settings().step_tokens) * 9 // 8  # with padding
    num_windows = min(GENERATION_BATCH_SIZE, plan.num_samples, get_cache_budget(plan) // window_bytes)
    return _estimate_int8_bytes(plan) + window_bytes * max(num_windows, 1)


def _estimate_int8_bytes(plan: Plan) -> int:
    return sum(math.prod(entry.shape) for entry in plan.checkpoint.entries.values()) * 11 // 10


def estimate_costs(plan: Plan, num_tokens: int) -> Costs:
    scheme = plan.recipe.grid.scheme
    shapes = plan.selected_layers.values()
    largest_tensor = max(plan.checkpoint.entries.values(), key=lambda entry: entry.nbytes)
    bytes_per_float = largest_tensor.nbytes / math.prod(largest_tensor.shape)
    bytes_per_weight = scheme.bits / 8 + (3 / scheme.group_size if scheme.group_size else 0)
    num_weights = sum(rows * columns for rows, columns in shapes)
    output_bytes = plan.checkpoint.nbytes + num_weights * (bytes_per_weight - bytes_per_float)
    max_block_weights = max(sum(layer.rows * layer.columns for layer in block.layers) for block in plan.blocks)
    shard_bytes = bytes_per_weight * max_block_weights
    disk_bytes = output_bytes + max(shard_bytes, largest_tensor.nbytes)
    if not plan.options.needs_calibration:
        memory_bytes = _PROCESS_BYTES + 2 * largest_tensor.nbytes
        seconds = num_weights / _ROUNDED_WEIGHTS_PER_SECOND
        return Costs(int(memory_bytes), int(output_bytes), int(disk_bytes), math.ceil(seconds / plan.num_threads))

    num_streams = 2 if plan.recipe.corrects_error else 1
    hidden_size = plan.architecture.hidden_size
    activation_bytes = num_streams * num_tokens * (18 * hidden_size + 4 * max(columns for _, columns in shapes))
    solver_bytes = max(12 * columns**2 + 48 * rows * columns for rows, columns in shapes)
    working_bytes = max(activation_bytes + solver_bytes + shard_bytes, 2 * largest_tensor.nbytes)
    forward_products = num_tokens * _count_active_weights(plan)
    solver_operations = sum(columns**2 * (columns + 6 * num_streams * rows) for rows, columns in shapes)
    operations = 4 * num_streams * forward_products + solver_operations
    if plan.options.calibration is None:
        working_bytes = max(working_bytes, estimate_generation_bytes(plan))
        operations += 2 * forward_products
    return Costs(
        memory_bytes=int(_PROCESS_BYTES + _TORCH_BYTES + working_bytes),
        output_bytes=int(output_bytes),
        disk_bytes=int(disk_bytes + 2 * num_streams * num_tokens * hidden_size * 4),
        seconds=math.ceil(operations / _OPERATIONS_PER_SECOND / plan.num_threads),
    )


def _count_active_weights(plan: Plan) -> float:
    """Return the mean count of quantized weights that multiply one token."""
    token_fractions = {
        layer.name: op.routing.top_k / len(op.experts)
        for block in plan.blocks
        for op in block.graph.ops
        if isinstance(op, Experts)
        for expert in op.experts
        for layer in expert
    }
    return sum(rows * columns * token_fractions.get(name, 1) for name, (rows, columns) in plan.selected_layers.items())
