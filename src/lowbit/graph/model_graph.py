"""A model as a flat list of operations that refer to unread weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lowbit.core.arrays import ceil_div
from lowbit.core.weight import TensorRef, WeightRef
from lowbit.graph.ops import CausalConv, LatentAttention, Value, WriteKVCache

LOGITS = "logits"
"""The name of a language model's output."""


@dataclass(frozen=True)
class ModelGraph:
    outputs: Mapping[str, Value]
    layer_names: Sequence[str] = ()
    """The checkpoint's module for each `layer_index`."""
    cache_windows: Sequence[int | None] = (None,)
    """The sliding window of each cache group. Like `layer_names`, it describes the full model in any slice of it."""

    @cached_property
    def ops(self) -> list[Value]:
        """All that the outputs depend on, layer by layer, with each operation after its inputs."""
        ordered: dict[Value, None] = {}
        stack = list(self.outputs.values())[::-1]
        while stack:
            if missing := [value for value in stack[-1].get_inputs().values() if value not in ordered]:
                stack += missing[::-1]
            else:
                ordered[stack.pop()] = None
        return sorted(ordered, key=lambda op: op.layer_index)

    @cached_property
    def consumers(self) -> Mapping[Value, list[Value]]:
        """The operations that read each value, once for each time that they do."""
        consumers: dict[Value, list[Value]] = {op: [] for op in self.ops}
        for op in self.ops:
            for value in op.get_inputs().values():
                consumers[value].append(op)
        return consumers

    @property
    def has_state(self) -> bool:
        """Whether a layer is recurrent, so that a token can be neither computed twice nor skipped."""
        return any(isinstance(op, CausalConv) for op in self.ops)

    def has_one_use(self, value: Value) -> bool:
        return len(self.consumers[value]) == 1 and value not in self.outputs.values()

    def list_weights(self) -> list[WeightRef | TensorRef]:
        """Return every weight once, in the order of first use."""
        return list(dict.fromkeys(weight for op in self.ops for weight in list_weights(op)))

    def rewrite(self, replace_op: Callable[[Value, Mapping[Value, Value]], Value | None]) -> "ModelGraph":
        """Return the graph with each operation replaced, in order. What the outputs no longer need is dropped.

        `replace_op` takes an operation of this graph and the replacements of all earlier ones. None keeps it.
        """
        replacements: dict[Value, Value] = {}
        for op in self.ops:
            replacements[op] = replace_op(op, replacements) or replace_inputs(op, replacements)
        return replace(self, outputs={name: replacements[value] for name, value in self.outputs.items()})


def replace_inputs[V: Value](op: V, replacements: Mapping[Value, Value], **changes: object) -> V:
    """Return `op` on the replacements of its inputs, with any other `changes` to its fields."""
    changed = {name: replacements[value] for name, value in op.get_inputs().items() if replacements[value] is not value}
    return replace(op, **changed | changes) if changed or changes else op  # type: ignore[arg-type]


def list_weights(op: Value) -> Iterator[WeightRef | TensorRef]:
    stack = list(vars(op).values())[::-1]
    while stack:
        if isinstance(item := stack.pop(), WeightRef | TensorRef):
            yield item
        elif isinstance(item, list | tuple):
            stack += item[::-1]


def assign_cache_groups(graph: ModelGraph) -> ModelGraph:
    """Divide the paged caches into groups of about equal size, each with one window, so that one pool serves all."""
    by_window: dict[int | None, list[Value]] = defaultdict(list)
    for op in graph.ops:
        if isinstance(op, WriteKVCache | LatentAttention):
            by_window[op.cache_spec.sliding_window].append(op)
    if not by_window:
        return graph
    counts = [len(ops) for ops in by_window.values()]
    # Each group costs a block table, and each layer that a group lacks wastes its share of a block.
    group_size = max(
        size for size in range(1, max(counts) + 1) if sum(-count % size for count in counts) <= sum(counts) / 10
    )
    windows: list[int | None] = []
    groups: dict[Value, int] = {}
    for window, ops in by_window.items():
        groups |= {op: len(windows) + index // group_size for index, op in enumerate(ops)}
        windows += [window] * ceil_div(len(ops), group_size)
    grouped = graph.rewrite(lambda op, new: replace_inputs(op, new, cache_group=groups[op]) if op in groups else None)
    return replace(grouped, cache_windows=windows)
