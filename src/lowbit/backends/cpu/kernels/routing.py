"""Dispatching tokens to experts. A pair is a token and one of its choices, with the index `token * top_k + choice`."""

from typing import NamedTuple

import numpy as np

from lowbit.backends.cpu.compiler.language import Pointer, compiled
from lowbit.backends.cpu.compiler.memory import load, store, store_first
from lowbit.backends.cpu.compiler.pointers import view
from lowbit.backends.cpu.compiler.tiles import LANES, exp, fill_tile, fma, lane_max, lane_sum, mask_lanes, maximum
from lowbit.backends.cpu.kernels.linear import JOB_WORDS
from lowbit.backends.cpu.kernels.rows import Rows


class RoutingParameters(NamedTuple):
    """`Routing`, as kernel arguments."""

    top_k: int
    uses_sigmoid: int
    bias: Pointer
    num_groups: int
    top_k_groups: int
    group_score_terms: int
    normalize: int
    scale: float


class Dispatch(NamedTuple):
    """The pairs of one bank of experts as rows, sorted by expert."""

    sources: Pointer
    matrices: Pointer
    targets: Pointer
    jobs: Pointer
    row_count: Pointer
    job_count: Pointer


@compiled
def _compute_scores(logits: Pointer, count: int, uses_sigmoid: int, scores: Pointer) -> None:
    if uses_sigmoid:
        for i in range(0, count, LANES):
            store(scores + i, fill_tile(1.0, 1, 1) / (exp(load(logits + i) * -1.0) + 1.0))
        return
    max_value = fill_tile(-np.inf, 1, 1)
    total = fill_tile(0.0, 1, 1)
    for i in range(0, count, LANES):
        max_value = maximum(max_value, mask_lanes(load(logits + i), 0, count - i, -np.inf))
    for i in range(0, count, LANES):
        terms = mask_lanes(exp(load(logits + i) - lane_max(max_value)), 0, count - i, 0.0)
        store(scores + i, terms)
        total = total + terms
    for i in range(0, count, LANES):
        store(scores + i, load(scores + i) / lane_sum(total))


@compiled
def _select_max(values: Pointer, is_available: Pointer, count: int) -> int:
    """Return the index of the first maximum of the available values, even among NaNs, and mark it unavailable."""
    argmax = -1
    max_value = np.float32(0)
    for i in range(count):
        if is_available[i] and (argmax < 0 or values[i] > max_value):
            argmax = i
            max_value = values[i]
    is_available[argmax] = 0
    return argmax


@compiled
def choose_experts(
    first: int,
    last: int,
    scratch: Pointer,
    logits: Rows,
    routing: RoutingParameters,
    choices: Pointer,
    weights: Pointer,
) -> None:
    """Write the expert and the weight of each pair, for one token in each task."""
    num_experts = logits.num_columns
    size = logits.num_columns // routing.num_groups
    stride = logits.num_columns + LANES
    scores = view(scratch, "float32")
    biased_scores = scores + stride
    group_scores = scores + 2 * stride
    is_available = view(scores + 3 * stride, "int32")
    is_group_available = view(scores + 4 * stride, "int32")
    for token in range(first, last):
        _compute_scores(logits.data + token * logits.stride, num_experts, routing.uses_sigmoid, scores)
        for expert in range(num_experts):
            biased_scores[expert] = scores[expert] + routing.bias[expert]
            is_available[expert] = 1
        if routing.top_k_groups < routing.num_groups:
            for group in range(routing.num_groups):
                group_scores[group] = 0
                is_group_available[group] = 1
                for _ in range(routing.group_score_terms):
                    start = group * size
                    group_scores[group] += biased_scores[
                        start + _select_max(biased_scores + start, is_available + start, size)
                    ]
            for _ in range(routing.top_k_groups):
                _select_max(group_scores, is_group_available, routing.num_groups)
            for expert in range(num_experts):
                is_available[expert] = 1 - is_group_available[expert // size]
        total = np.float32(1e-20)
        for pair in range(token * routing.top_k, (token + 1) * routing.top_k):
            choices[pair] = _select_max(biased_scores, is_available, num_experts)
            total += scores[choices[pair]]
        for pair in range(token * routing.top_k, (token + 1) * routing.top_k):
            weights[pair] = scores[choices[pair]] / (total if routing.normalize else np.float32(1)) * routing.scale


@compiled
def sort_pairs(
    _: int,
    __: int,
    scratch: Pointer,
    choices: Pointer,
    tokens: Pointer,
    top_k: int,
    matrix_indices: Pointer,
    bank_size: int,
    job_rows: int,
    out: Dispatch,
) -> None:
    """Sort the pairs by expert, in one task. An expert that no token chose gets no job.

    `matrix_indices` has each expert's matrix in this bank, or -1.
    """
    next_row = view(scratch, "int32")
    for matrix in range(bank_size):
        next_row[matrix] = 0
    for pair in range(tokens[0] * top_k):
        if matrix_indices[choices[pair]] >= 0:
            next_row[matrix_indices[choices[pair]]] += 1
    rows = jobs = 0
    for matrix in range(bank_size):
        stop = rows + next_row[matrix]
        for start in range(rows, stop, job_rows):
            job = out.jobs + jobs * JOB_WORDS
            job[0] = matrix
            job[1] = start
            job[2] = min(job_rows, stop - start)
            jobs += 1
        next_row[matrix] = rows
        rows = stop
    out.row_count[0] = rows
    out.job_count[0] = jobs
    for token in range(tokens[0]):
        for pair in range(token * top_k, (token + 1) * top_k):
            matrix = matrix_indices[choices[pair]]
            if matrix >= 0:
                row = next_row[matrix]
                out.sources[row] = token
                out.matrices[row] = matrix
                out.targets[row] = pair
                next_row[matrix] = row + 1


@compiled
def sum_pairs(
    first: int, last: int, _: Pointer, pairs: Rows, weights: Pointer, top_k: int, addend: Rows, scale: float, out: Rows
) -> None:
    """Compute `addend + scale * the weighted sum of a token's pairs`, in the order of choice."""
    for token in range(first, last):
        for i in range(0, out.num_columns, LANES):
            total = fill_tile(0.0, 1, 1)
            for pair in range(token * top_k, (token + 1) * top_k):
                total = fma(load(pairs.data + (pair * pairs.stride + i)), weights[pair], total)
            y = fma(total, scale, load(addend.data + (token * addend.stride + i)))
            store_first(out.data + (token * out.stride + i), y, out.num_columns - i)
