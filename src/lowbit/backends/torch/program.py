"""A compiled graph: its operations' kernels in order, with each value freed after its last use."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch

from lowbit.core.weight import WeightRef, WeightRole
from lowbit.graph.model_graph import ModelGraph, list_weights
from lowbit.graph.ops import Value

type Kernel = Callable[..., Any]
"""Takes the step, and then the operation's inputs as keywords, by field name. Returns the operation's result."""


class _Instruction(NamedTuple):
    op: Value
    kernel: Kernel
    inputs: Mapping[str, Value]
    dead_values: list[Value]
    """The inputs that are not outputs, and that no later operation reads."""


def _has_vocabulary_weight(op: Value) -> bool:
    roles = WeightRole.EMBEDDING, WeightRole.HEAD
    return any(isinstance(weight, WeightRef) and weight.role in roles for weight in list_weights(op))


class Program:
    def __init__(self, graph: ModelGraph, compile_op: Callable[[Value], Kernel]) -> None:
        self.graph = graph
        dead_values: dict[Value, list[Value]] = {op: [] for op in graph.ops}
        for value, consumers in graph.consumers.items():
            if value not in graph.outputs.values():
                dead_values[consumers[-1]].append(value)
        # The embedding and the head are the largest weights, so they load while memory is free for working copies.
        kernels = {op: compile_op(op) for op in sorted(graph.ops, key=_has_vocabulary_weight, reverse=True)}
        self._layers = [
            [_Instruction(op, kernels[op], op.get_inputs(), dead_values[op]) for op in ops]
            for _, ops in groupby(graph.ops, lambda op: op.layer_index)
        ]

    def run_step(self, step: object) -> dict[str, Any]:
        """Return the graph's outputs by name."""
        values: dict[Value, Any] = {}
        for _ in self.run_layers(step, values):
            pass
        return {name: values[value] for name, value in self.graph.outputs.items()}

    def run_layers(self, step: object, values: dict[Value, Any]) -> Iterator[None]:
        """Yield after each layer. `values` holds the live results, which at the end are the outputs."""
        for instructions in self._layers:
            with torch.inference_mode():
                for op, kernel, inputs, dead_values in instructions:
                    values[op] = kernel(step, **{name: values[value] for name, value in inputs.items()})
                    for value in dead_values:
                        del values[value]
            yield
