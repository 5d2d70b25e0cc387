"""Linear layers that are more than one call of `multiply`."""

from collections.abc import Callable, Sequence

import torch

from lowbit.backends.cuda.matmul import multiply
from lowbit.backends.cuda.packed_weights import PackedWeights
from lowbit.backends.cuda.sums import PendingSum, Rows, compute_rows
from lowbit.backends.cuda.target import Target
from lowbit.backends.torch.functions import ACTIVATIONS
from lowbit.core.weight import Weight
from lowbit.graph.specs import Activation


class Projections:
    """Layers of one input. Neighbors that read it alike are one matmul."""

    def __init__(self, weights: Sequence[Weight], target: Target) -> None:
        runs = [[weights[0]]]
        for weight in weights[1:]:
            if weight.has_same_input_format(runs[-1][0]):
                runs[-1].append(weight)
            else:
                runs.append([weight])
        self._runs = [(PackedWeights([run], target), [weight.rows for weight in run]) for run in runs]

    def __call__(self, x: Rows) -> list[PendingSum]:
        return [
            PendingSum(packed.target, terms)
            for packed, sizes in self._runs
            for terms in multiply(packed, compute_rows(x)).split_with_sizes(sizes, dim=2)
        ]


def build_gated_layer(gate: Weight, up: Weight, activation: Activation, target: Target) -> Callable[[Rows], Rows]:
    """Return the function `activation(gate(x)) * up(x)`."""
    if gate.has_same_input_format(up):
        packed = PackedWeights([[gate, up]], target, activation)
        return lambda x: multiply(packed, compute_rows(x))[:, 0]
    project = Projections([gate, up], target)
    return lambda x: apply_gate(activation, *map(compute_rows, project(x)))


def apply_gate(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return (ACTIVATIONS[activation](gate.float()) * up).to(up.dtype)


class Head:
    """Logits are float32, since 16 bits would make ties. All graphs write them to one buffer."""

    def __init__(self, weights: PackedWeights) -> None:
        self._weights = weights
        self._logits = weights.target.empty(0, weights.output_count, dtype=torch.float32)

    def reserve_rows(self, row_count: int) -> None:
        if row_count > len(self._logits):
            self._logits = self._logits.new_empty(row_count, self._weights.output_count)

    def __call__(self, step: object, x: Rows) -> torch.Tensor:
        x = compute_rows(x)
        self.reserve_rows(len(x))
        return multiply(self._weights, x, self._logits[: len(x)])[:, 0]
