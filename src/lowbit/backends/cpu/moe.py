"""Recording a mixture of experts. Routing happens in the replay, and only the chosen experts are read."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.command_buffer import ONE_TASK, Count, Tasks, allocate_temporary
from lowbit.backends.cpu.elementwise import get_kernel_setting
from lowbit.backends.cpu.kernels.linear import JOB_WORDS
from lowbit.backends.cpu.kernels.routing import Dispatch, RoutingParameters, choose_experts, sort_pairs, sum_pairs
from lowbit.backends.cpu.linear import (
    JOB_ROWS,
    GatedProjection,
    MatmulWork,
    make_zeros_like,
    pack_linear,
    record_matmul,
)
from lowbit.backends.cpu.packed_weights import Layout, PackedMatrices, Packer, can_fuse
from lowbit.backends.cpu.tensor import Tensor
from lowbit.core.arrays import Array, ceil_div
from lowbit.core.errors import LowbitError
from lowbit.core.weight import Weight
from lowbit.graph.ops import Experts
from lowbit.graph.specs import GatedMlp


class _Bank(NamedTuple):
    """Experts whose weights have the same layouts, so that one kernel call serves all."""

    gate_up: GatedProjection
    down: PackedMatrices
    matrix_indices: Array
    """int32 [num_experts]: each expert's index in the packed weights, or -1 if it is absent."""
    num_matrices: int


class ExpertsLayer:
    def __init__(self, packer: Packer, op: Experts) -> None:
        self._routing = _load_routing(op)
        self._size = op.size
        experts = [GatedMlp(*(weight.load_weight() for weight in expert)) for expert in op.experts]
        local_indices = np.arange(op.router_logits.size)
        if op.local_experts:  # One tiny expert of zeros stands for those on other ranks.
            local_indices[:] = len(experts)
            local_indices[op.local_experts] = range(len(experts))
            experts.append(_make_zero_expert(op.x.size, op.size))
        self._banks = []
        for members in _group_by_layout(experts):
            matrix_indices = np.full(len(experts), -1, np.int32)
            matrix_indices[members] = range(len(members))
            gates, ups, downs = zip(*(experts[index] for index in members), strict=True)
            gate_up = GatedProjection(packer, gates, ups, op.activation)
            down = pack_linear(packer, [[weight] for weight in downs])
            self._banks.append(_Bank(gate_up, down, matrix_indices[local_indices], len(members)))

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        top_k = self._routing.top_k
        max_pairs = x.count.maximum * top_k
        expert_ids = allocate_temporary(max_pairs, 1, np.int32)
        weights = allocate_temporary(max_pairs, 1)
        x.commands.add_kernel(choose_experts, x.row_tasks, router_logits.rows, self._routing, expert_ids, weights)

        pairs = Tensor.allocate(x.commands, Count(max_pairs), self._size)
        for bank in self._banks:
            row_count = Count(max_pairs)
            job_count = Count(ceil_div(max_pairs, JOB_ROWS) + bank.num_matrices)  # each expert may end on a short job
            sources, matrices, targets = (allocate_temporary(max_pairs, 1, np.int32) for _ in range(3))
            jobs = allocate_temporary(job_count.maximum, JOB_WORDS, np.int32)
            dispatch = Dispatch(sources, matrices, targets, jobs, row_count.cell, job_count.cell)
            settings = top_k, bank.matrix_indices, bank.num_matrices, JOB_ROWS
            x.commands.add_kernel(sort_pairs, ONE_TASK, expert_ids, x.count.cell, *settings, dispatch)
            work = MatmulWork(x.count, top_k / router_logits.num_columns, row_count, jobs, Tasks(job_count), matrices)
            hidden = bank.gate_up.record(replace(work, sources=sources), x)
            record_matmul(bank.down, replace(work, targets=targets), hidden, pairs)

        out = x.allocate_like(self._size)
        addend = (residual or make_zeros_like(out)).rows
        x.commands.add_kernel(sum_pairs, x.row_tasks, pairs.rows, weights, top_k, addend, float(scale), out.rows)
        return out


def _group_by_layout(experts: Sequence[GatedMlp[Weight]]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, expert in enumerate(experts):
        groups[can_fuse(expert.gate, expert.up), expert.up.rows, *map(Layout.from_weight, expert)].append(index)
    return list(groups.values())


def _make_zero_expert(input_size: int, output_size: int) -> GatedMlp[Weight]:
    up = Weight.from_floats("remote expert", np.zeros((16, input_size), np.float32))
    down = Weight.from_floats("remote expert", np.zeros((output_size, 16), np.float32))
    return GatedMlp(up, up, down)


def _load_routing(op: Experts) -> RoutingParameters:
    routing = op.routing
    num_experts = op.router_logits.size
    group_size, remainder = divmod(num_experts, routing.num_groups)
    top_k_groups = min(routing.top_k_groups, routing.num_groups)
    lacks_score_terms = top_k_groups < routing.num_groups and routing.group_score_terms > group_size
    if remainder or routing.top_k > top_k_groups * group_size or lacks_score_terms:
        raise LowbitError(
            f"Layer {op.layer_index} cannot choose {routing.top_k} of {num_experts} experts "
            f"from {top_k_groups} of their {routing.num_groups} groups."
        )
    return RoutingParameters(
        top_k=routing.top_k,
        uses_sigmoid=get_kernel_setting({"softmax": False, "sigmoid": True}, routing.scoring, "scoring"),
        bias=np.array(op.score_bias.load_tensor() if op.score_bias else np.zeros(num_experts), np.float32),
        num_groups=routing.num_groups,
        top_k_groups=top_k_groups,
        group_score_terms=routing.group_score_terms,
        normalize=routing.normalize,
        scale=float(routing.scale),
    )
