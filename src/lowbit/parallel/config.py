"""How many ranks run a model, and which part of its graph each one holds."""

from dataclasses import dataclass

from lowbit.core.errors import LowbitError
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import BEFORE_LAYERS, Attention, EncoderAttention, Experts, LatentAttention
from lowbit.graph.partition import partition_range
from lowbit.graph.sharding import shard_graph, slice_layers


@dataclass(frozen=True)
class ParallelConfig:
    """Ranks are numbered stage by stage, so the tensor ranks of a stage are consecutive."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def check_model(self, graph: ModelGraph, encoder_graph: ModelGraph | None) -> None:
        """Refuse sizes that would leave a rank without a head, an expert or a layer."""
        counts = set()
        for op in [*graph.ops, *(encoder_graph.ops if encoder_graph else ())]:
            match op:
                case Attention() | LatentAttention():
                    counts.add((op.spec.num_heads, "attention heads"))
                case EncoderAttention():
                    counts.add((op.num_heads, "heads in its vision encoder"))
                case Experts():
                    counts.add((len(op.experts), "experts"))
        if counts:
            _check_size("tensor_parallel_size", self.tensor_parallel_size, *min(counts))
        _check_size("pipeline_parallel_size", self.pipeline_parallel_size, len(graph.layer_names), "layers")

    def get_layer_indices(self, num_layers: int, rank: int) -> range:
        return partition_range(num_layers, self.pipeline_parallel_size)[rank // self.tensor_parallel_size]

    def get_rank_graph(self, graph: ModelGraph, rank: int) -> ModelGraph:
        """Return a rank's shard of the language model. The first stage has the embedding, and the last the head."""
        if self.pipeline_parallel_size > 1:
            num_layers = len(graph.layer_names)
            layers = self.get_layer_indices(num_layers, rank)
            start = BEFORE_LAYERS if layers.start == 0 else layers.start
            stop = num_layers + 1 if layers.stop == num_layers else layers.stop
            graph = slice_layers(graph, range(start, stop))
        tensor_rank = rank % self.tensor_parallel_size
        return shard_graph(graph, tensor_rank, self.tensor_parallel_size, expert_parallel=self.enable_expert_parallel)

    def get_rank_encoder(self, encoder_graph: ModelGraph | None, rank: int) -> ModelGraph | None:
        """Return a rank's shard of the vision encoder, which only the first stage holds."""
        if encoder_graph is None or rank >= self.tensor_parallel_size:
            return None
        return shard_graph(encoder_graph, rank, self.tensor_parallel_size)


def _check_size(name: str, size: int, max_size: int, unit: str) -> None:
    if not 1 <= size <= max_size:
        raise LowbitError(
            f"{name} is {size}, but the model has {max_size} {unit}. Any size from 1 to {max_size} works."
        )
