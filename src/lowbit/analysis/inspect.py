"""Describing a checkpoint from its headers. The fields of these dataclasses are JSON keys."""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs, get_stored_module
from lowbit.analysis.memory import (
    RankMemory,
    count_token_bytes,
    estimate_cache_layout,
    estimate_loaded_bytes,
    estimate_rank_memory,
)
from lowbit.analysis.problems import find_problems
from lowbit.api import sizing
from lowbit.api.settings import Settings
from lowbit.backends.cpu.isa import choose_isa
from lowbit.backends.cpu.kernel_selection import describe_kernel
from lowbit.core.errors import LowbitError
from lowbit.core.machine import get_available_memory
from lowbit.core.scheme import Scheme
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.formats.hub import open_headers
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Precision
from lowbit.models import read_architecture
from lowbit.parallel.config import ParallelConfig

_DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class LayerKind:
    name: str
    """With `*` for the indices of layers and experts."""
    count: int
    parameters: int
    scheme: str
    kernel: str


@dataclass(frozen=True)
class Memory:
    """In bytes, except for the counts of tokens."""

    weights: int
    to_load: int
    """Loading is refused if less is available."""
    cache_per_token: int
    """For a token that is within every layer's window."""
    context_tokens: int
    cache: int
    """For one sequence of `context_tokens`, with its recurrent state."""
    available: int
    cache_tokens_that_fit: int
    """In the default cache, which is half of what loading leaves, as sequences of `context_tokens`."""


@dataclass(frozen=True)
class Inspection:
    model: str
    format: str
    architecture: str
    blocks: int
    vision: bool
    max_context: int
    parameters: int
    file_bytes: int
    instruction_set: str
    layers: list[LayerKind]
    memory: Memory
    fits: bool
    problems: list[str]
    ranks: list[RankMemory]
    """Empty for one process, or if there are problems."""


def inspect(
    model: str | os.PathLike[str],
    *,
    max_model_len: int | None = None,
    parallel_config: ParallelConfig | None = None,
    **get_hub_options: Any,
) -> Inspection:
    """Describe `model`, and list its invalid tensors. Raise `LowbitError` if its files or config cannot be read."""
    checkpoint = open_headers(os.fspath(model), **get_hub_options)
    architecture = read_architecture(checkpoint.config)
    if max_model_len is not None and not 1 <= max_model_len <= architecture.max_context:
        raise LowbitError(f"--max-model-len must be from 1 to {architecture.max_context}, the model's context.")
    graphs, problems = find_problems(checkpoint, architecture)
    context_length = max_model_len or min(architecture.max_context, _DEFAULT_CONTEXT)
    settings = Settings()
    ranks = []
    if parallel_config and not problems:
        parallel_config.check_model(graphs.decoder, graphs.encoder)
        settings = Settings(tensor_parallel_size=parallel_config.tensor_parallel_size)
        ranks = estimate_rank_memory(graphs, parallel_config, context_length, settings.step_tokens)
    precision = Precision(reference=False, weight_only=checkpoint.weight_only)
    memory = _estimate_memory(graphs, precision, settings, len(ranks) or 1, context_length)
    return Inspection(
        model=os.fspath(model),
        format=checkpoint.format,
        architecture=architecture.name,
        blocks=architecture.num_layers,
        vision=architecture.vision is not None,
        max_context=architecture.max_context,
        parameters=_count_parameters(checkpoint),
        file_bytes=checkpoint.nbytes,
        instruction_set=choose_isa().name,
        layers=_group_layers(checkpoint, precision),
        memory=memory,
        fits=memory.cache_tokens_that_fit >= context_length,
        problems=problems,
        ranks=ranks,
    )


def _estimate_memory(
    graphs: CheckpointGraphs, precision: Precision, settings: Settings, num_ranks: int, context_length: int
) -> Memory:
    weights = graphs.list_weights()
    stored_bytes = sum(weight.num_bytes for weight in weights) or graphs.checkpoint.nbytes
    loaded_bytes = estimate_loaded_bytes(weights, precision) or stored_bytes
    required_bytes = num_ranks * sizing.estimate_loading_bytes(settings, graphs.architecture, stored_bytes // num_ranks)
    available_bytes = get_available_memory()
    cache = estimate_cache_layout(graphs.decoder)
    num_cached_tokens = 0
    if weights and available_bytes >= required_bytes:
        budget = (available_bytes - loaded_bytes - num_ranks * sizing.RUNTIME_BYTES) // 2
        num_blocks = max(budget - cache.state_bytes, 0) // (cache.block_bytes or 1)
        num_cached_tokens = cache.count_tokens(sizing.make_limits(settings, context_length, num_blocks))
        if num_blocks < cache.count_blocks(context_length, settings.step_tokens):
            num_cached_tokens = cache.fit_context(context_length, settings.step_tokens, num_blocks)
    return Memory(
        weights=loaded_bytes,
        to_load=required_bytes,
        cache_per_token=count_token_bytes(graphs.decoder),
        context_tokens=context_length,
        cache=cache.count_sequence_bytes(context_length, settings.step_tokens),
        available=available_bytes,
        cache_tokens_that_fit=num_cached_tokens,
    )


def _count_parameters(checkpoint: Checkpoint) -> int:
    layers = checkpoint.opened_weights.values()
    num_layer_parameters = sum(layer.rows * (layer.columns + layer.declares_bias) for layer in layers)
    return num_layer_parameters + sum(math.prod(tensor.shape) for tensor in checkpoint.opened_tensors.values())


def _group_layers(checkpoint: Checkpoint, precision: Precision) -> list[LayerKind]:
    groups: dict[tuple[str, Scheme], list[WeightRef]] = defaultdict(list)
    for name, layer in checkpoint.opened_weights.items():
        if layer.role != WeightRole.VISION_EMBEDDING:
            pattern = re.sub(r"\b(layers|blocks|experts)\.\d+", r"\1.*", get_stored_module(layer))
            groups[pattern, checkpoint.stored_schemes[name]].append(layer)
    return [
        LayerKind(
            name=pattern,
            count=len(layers),
            parameters=sum(layer.rows * layer.columns for layer in layers),
            scheme=str(scheme),
            kernel=describe_kernel(layers[0], precision),
        )
        for (pattern, scheme), layers in groups.items()
    ]
