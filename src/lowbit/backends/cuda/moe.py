"""Mixtures of experts. No launch depends on the routing, so the host never waits for it and a graph can replay it."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from lowbit.backends.cuda.kernels import moe as kernels
from lowbit.backends.cuda.linear import apply_gate
from lowbit.backends.cuda.matmul import Routes, multiply_routed
from lowbit.backends.cuda.packed_weights import Fused, PackedWeights, get_layout
from lowbit.backends.cuda.sums import PendingSum, Rows, compute_rows, get_terms
from lowbit.backends.cuda.target import Target
from lowbit.graph import ops
from lowbit.graph.specs import Activation

_Members = tuple[int, ...]
"""Experts whose layers have one layout."""


class Experts:
    def __init__(self, op: ops.Experts, score_bias: torch.Tensor | None, target: Target) -> None:
        self._op, self._score_bias, self._target = op, score_bias, target
        self._memberships: dict[_Members, tuple[torch.Tensor, torch.Tensor]] = {}
        gate_ups = [(expert.gate.load_weight(), expert.up.load_weight()) for expert in op.experts]
        if all(gate.has_same_input_format(up) for gate, up in gate_ups):
            self._gate_up = [self._pack(gate_ups, op.activation)]
        else:
            self._gate_up = [self._pack([[pair[index]] for pair in gate_ups]) for index in (0, 1)]
        self._down = self._pack([[expert.down.load_weight()] for expert in op.experts])

    def __call__(self, step: object, x: Rows, router_logits: Rows) -> PendingSum:
        x = compute_rows(x)
        chosen, weights = self._route(get_terms(router_logits).contiguous())
        routes = {members: self._group(chosen, *tensors) for members, tensors in self._memberships.items()}

        def apply_layer(layer: dict[_Members, PackedWeights], inputs: torch.Tensor) -> torch.Tensor:
            out = self._target.empty(chosen.numel(), next(iter(layer.values())).output_count)
            if len(out):
                for members, packed in layer.items():
                    multiply_routed(packed, inputs, out, routes[members])
            return out

        hidden = [apply_layer(layer, x) for layer in self._gate_up]
        outputs = apply_layer(self._down, hidden[0] if len(hidden) == 1 else apply_gate(self._op.activation, *hidden))
        terms = outputs.view(*chosen.shape, outputs.shape[1])
        return PendingSum(self._target, terms, weights)

    def _pack(self, layers: Sequence[Fused], activation: Activation | None = None) -> dict[_Members, PackedWeights]:
        """Pack the same layer of every expert, once for each layout among them."""
        by_layout: dict[Hashable, list[int]] = {}
        for expert, layer in enumerate(layers):
            by_layout.setdefault(get_layout(layer), []).append(expert)
        packed = {}
        for members in by_layout.values():
            indices = np.full(len(layers) + 1, -1, np.int32)
            indices[members] = range(len(members))
            self._memberships[tuple(members)] = (
                self._target.send(np.array(members, np.int32)),
                self._target.send(indices),
            )
            packed[tuple(members)] = PackedWeights([layers[expert] for expert in members], self._target, activation)
        return packed

    def _route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each token's experts and their weights, both [tokens, top_k]."""
        target, routing, local_experts = self._target, self._op.routing, self._op.local_experts
        chosen = target.empty(len(logits), routing.top_k, dtype=torch.int32)
        weights = target.empty(len(logits), routing.top_k, dtype=torch.float32)
        target.launch(
            kernels.route_tokens, (len(logits),), logits, self._score_bias, chosen, weights, float(routing.scale),
            EXPERTS=logits.shape[2], TERMS=logits.shape[1], TOP_K=routing.top_k, SCORING=routing.scoring,
            GROUPS=routing.num_groups, KEPT_GROUPS=routing.top_k_groups, GROUP_TERMS=routing.group_score_terms,
            NORMALIZE=routing.normalize, FIRST_LOCAL=local_experts.start if local_experts else 0,
            LOCAL_EXPERTS=len(self._op.experts), num_warps=1,
        )  # fmt: skip
        return chosen, weights

    def _group(self, chosen: torch.Tensor, members: torch.Tensor, indices: torch.Tensor) -> Routes:
        pairs = self._target.empty(len(members), len(chosen), dtype=torch.int32)
        counts = self._target.empty(len(members), dtype=torch.int32)
        self._target.launch(
            kernels.group_pairs, (len(members),), chosen, members, pairs, counts, chosen.numel(), len(chosen),
            BLOCK=128 if len(chosen) <= 16 else 2048, num_warps=1 if len(chosen) <= 16 else 8,
        )  # fmt: skip
        return Routes(chosen, indices, pairs, counts)
