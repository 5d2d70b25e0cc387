"""Routing: each token's experts, and each expert's tokens."""

import triton
import triton.language as tl

from lowbit.backends.cuda.kernels.chaining import wait_for_predecessor
from lowbit.backends.cuda.kernels.rows import sum_terms

_EXCLUDED = tl.constexpr(-1e38)


@triton.jit
def _keep_best_groups(
    priority: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_TERMS: tl.constexpr
) -> tl.tensor:
    """Lower the priority of experts outside the best groups to `_EXCLUDED`. `groups` has each expert's group."""
    indices = tl.arange(0, triton.next_power_of_2(GROUPS))
    is_member = groups[None, :] == indices[:, None]
    members = tl.where(is_member, priority[None, :], float("-inf"))
    scores, best = tl.max(members, 1, return_indices=True)
    if GROUP_TERMS == 2:
        scores += tl.max(tl.where(tl.arange(0, priority.shape[0])[None, :] == best[:, None], float("-inf"), members), 1)
    is_earlier_tie = (scores[None, :] == scores[:, None]) & (indices[None, :] < indices[:, None])
    rank = tl.sum(((scores[None, :] > scores[:, None]) | is_earlier_tie).to(tl.int32), 1)
    is_kept = tl.max((is_member & (rank < KEPT_GROUPS)[:, None]).to(tl.int32), 0) > 0
    return tl.where(is_kept, priority, tl.minimum(priority, _EXCLUDED))


@triton.jit
def route_tokens(
    logits: tl.tensor, bias: tl.tensor, chosen: tl.tensor, weights: tl.tensor, factor: tl.tensor,
    EXPERTS: tl.constexpr, TERMS: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr, GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr, GROUP_TERMS: tl.constexpr, NORMALIZE: tl.constexpr, FIRST_LOCAL: tl.constexpr,
    LOCAL_EXPERTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tokens). An expert that another rank holds is written as `LOCAL_EXPERTS`, with a weight of 0."""
    wait_for_predecessor(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    experts, ranks = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, triton.next_power_of_2(TOP_K))
    exists = experts < EXPERTS
    scores = sum_terms(logits + token * TERMS * EXPERTS + experts, exists, EXPERTS, TERMS)
    if SCORING == "softmax":
        scores = tl.where(exists, scores, float("-inf"))
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    priority = scores if bias is None else scores + tl.load(bias + experts, mask=exists, other=0)
    priority = tl.where(
        exists, tl.where(priority == priority, priority, 1e30), float("-inf")
    )  # NaN is chosen, and so propagates
    if KEPT_GROUPS < GROUPS:
        priority = _keep_best_groups(priority, experts // (EXPERTS // GROUPS), GROUPS, KEPT_GROUPS, GROUP_TERMS)
    picks = tl.zeros(ranks.shape, tl.int32)
    for rank in range(TOP_K):
        best = tl.argmax(priority, 0)
        picks = tl.where(ranks == rank, best, picks)
        priority = tl.where(experts == best, float("-inf"), priority)
    picked_scores = tl.where(ranks < TOP_K, tl.gather(scores, picks, 0), 0.0)
    if NORMALIZE:
        picked_scores /= tl.sum(picked_scores) + 1e-20  # sigmoids can all underflow
    picks -= FIRST_LOCAL
    is_local = (picks >= 0) & (picks < LOCAL_EXPERTS)
    tl.store(chosen + token * TOP_K + ranks, tl.where(is_local, picks, LOCAL_EXPERTS), mask=ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, tl.where(is_local, picked_scores * factor, 0.0), mask=ranks < TOP_K)


@triton.jit(do_not_specialize=["pair_count", "capacity"])
def group_pairs(
    chosen: tl.tensor, members: tl.tensor, pairs: tl.tensor, counts: tl.tensor, pair_count: tl.tensor,
    capacity: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (members). List the (token, rank) pairs that chose each of `members` in a row of `pairs`, in order."""
    member = tl.program_id(0)
    expert = tl.load(members + member)
    wait_for_predecessor(CHAINED)
    count = 0
    for start in range(0, pair_count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        matches = (tl.load(chosen + indices, mask=indices < pair_count, other=-1) == expert).to(tl.int32)
        tl.store(pairs + member * capacity + count + tl.cumsum(matches, 0) - 1, indices, mask=matches > 0)
        count += tl.sum(matches)
    tl.store(counts + member, count)
