"""A model's graphs as the blocks that are quantized one at a time, with weights under their output names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs
from lowbit.core.arrays import Array
from lowbit.core.weight import TensorRef, Weight, WeightRef
from lowbit.formats.experts import PROJECTIONS, get_expert_layer_name
from lowbit.graph.model_graph import ModelGraph, replace_inputs
from lowbit.graph.ops import Experts, Value
from lowbit.graph.sharding import slice_layers
from lowbit.graph.specs import GatedMlp


@dataclass(frozen=True, eq=False)
class Block:
    """A layer of a decoder or a vision encoder, or the encoder's merger. It is written as the shard `key`."""

    key: str
    stored_graph: ModelGraph
    """The slice of the model's graph, with the names on disk."""
    is_vision: bool = False

    @cached_property
    def graph(self) -> ModelGraph:
        return unstack_experts(self.stored_graph)

    @cached_property
    def layers(self) -> list[WeightRef]:
        return [weight for weight in self.graph.list_weights() if isinstance(weight, WeightRef)]

    def load_tensors(self) -> dict[str, Array]:
        """Return the tensors that are not linear layers, by name."""
        weights = self.graph.list_weights()
        return {weight.name: weight.load_tensor() for weight in weights if isinstance(weight, TensorRef)}


def list_blocks(graphs: CheckpointGraphs, *, include_vision: bool) -> list[Block]:
    """Return the blocks in the order of execution."""
    blocks = []
    if include_vision and (encoder := graphs.encoder):
        num_layers = len(encoder.layer_names)
        keys = [*(f"tower-{index:03}" for index in range(num_layers)), "merger"]
        blocks += [Block(key, slice_layer(encoder, index), is_vision=True) for index, key in enumerate(keys)]
    indices = range(graphs.architecture.num_layers)
    return blocks + [Block(f"block-{index:03}", slice_layer(graphs.decoder, index)) for index in indices]


def slice_layer(graph: ModelGraph, layer_index: int) -> ModelGraph:
    return slice_layers(graph, range(layer_index, layer_index + 1))


def unstack_experts(graph: ModelGraph) -> ModelGraph:
    """Return `graph` with a distinct name for each projection of each expert, as output checkpoints have."""

    def unstack_expert(expert: GatedMlp[WeightRef]) -> GatedMlp[WeightRef]:
        projections = zip(PROJECTIONS, expert, strict=True)
        return GatedMlp(
            *(_rename_layer(layer, get_expert_layer_name(layer.name, field)) for field, layer in projections)
        )

    def replace_op(op: Value, replacements: Mapping[Value, Value]) -> Value | None:
        if not isinstance(op, Experts):
            return None
        return replace_inputs(op, replacements, experts=list(map(unstack_expert, op.experts)))

    return graph.rewrite(replace_op)


def _rename_layer(layer: WeightRef, name: str) -> WeightRef:
    def load_slice(rows: range, columns: range) -> Weight:
        return replace(layer.load_slice(rows, columns), name=name)

    return layer if name == layer.name else replace(layer, name=name, load_slice=load_slice)
