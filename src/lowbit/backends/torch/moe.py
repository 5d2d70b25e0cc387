"""Routing, and running each expert on the tokens that chose it."""

from collections.abc import Callable, Sequence

import torch

from lowbit.backends.torch.functions import Function
from lowbit.graph.specs import Routing

type Mixture = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes the rows and both results of `route_tokens`, and returns the weighted sum of the experts' outputs."""


def route_tokens(
    logits: torch.Tensor, routing: Routing, score_bias: torch.Tensor | None, local_experts: range | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's expert indices and their weights, both [T, top_k]. Indices count from `local_experts`."""
    scores = logits.softmax(dim=-1) if routing.scoring == "softmax" else logits.sigmoid()
    biased_scores = scores if score_bias is None else scores + score_bias
    if routing.top_k_groups < routing.num_groups:
        biased_scores = _mask_groups(biased_scores, routing)
    expert_indices = _argsort_descending(biased_scores)[:, : routing.top_k]
    weights = scores.gather(1, expert_indices)
    if routing.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)  # all sigmoids can underflow
    if local_experts is not None:
        # No shape may depend on the routing, so another rank's expert becomes a local one with a weight of 0.
        is_local = (expert_indices >= local_experts.start) & (expert_indices < local_experts.stop)
        weights = weights * is_local
        expert_indices = (expert_indices - local_experts.start).clamp(0, len(local_experts) - 1)
    return expert_indices, weights * routing.scale


def _mask_groups(scores: torch.Tensor, routing: Routing) -> torch.Tensor:
    """Return `scores`, with -inf for the experts outside the `top_k_groups` highest-scoring groups."""
    groups = torch.unflatten(scores, 1, (routing.num_groups, -1))
    ranking = _argsort_descending(groups.topk(routing.group_score_terms).values.sum(dim=-1))
    is_dropped = torch.zeros_like(ranking, dtype=torch.bool).scatter_(1, ranking[:, routing.top_k_groups :], True)
    return groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


def _argsort_descending(scores: torch.Tensor) -> torch.Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


def create_gated_mlp(activate: Function, gate: Function, up: Function, down: Function) -> Function:
    return lambda x: down(activate(gate(x)) * up(x))


def mix_experts(
    experts: Sequence[Function], size: int, x: torch.Tensor, expert_indices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Return the weighted sum of each row's experts, [T, size]. Only experts that some row chose are run."""
    output = weights.new_zeros(len(x), size)
    for index in expert_indices.flatten().bincount().nonzero().flatten().tolist():
        rows, choices = torch.where(expert_indices == index)
        output.index_add_(0, rows, experts[index](x[rows]) * weights[rows, choices, None])
    return output.to(x.dtype)
