"""A checkpoint with the graphs of its model, built from headers alone."""

from dataclasses import dataclass

from lowbit.core.weight import TensorRef, WeightRef
from lowbit.formats.source import Checkpoint
from lowbit.graph.model_graph import ModelGraph
from lowbit.models import Architecture, read_architecture


@dataclass(frozen=True)
class CheckpointGraphs:
    checkpoint: Checkpoint
    architecture: Architecture
    decoder: ModelGraph
    encoder: ModelGraph | None

    def list_graphs(self) -> list[ModelGraph]:
        return [self.decoder, self.encoder] if self.encoder else [self.decoder]

    def list_weights(self) -> list[WeightRef | TensorRef]:
        """Return the weights of both graphs. A tied matrix appears twice: as the embedding and as the head."""
        return [weight for graph in self.list_graphs() for weight in graph.list_weights()]


def build_graphs(checkpoint: Checkpoint) -> CheckpointGraphs:
    """Raise `LowbitError` for the first tensor that is missing, misshapen or unused."""
    architecture = read_architecture(checkpoint.config)
    decoder = architecture.build_graph(checkpoint)
    encoder = architecture.vision.build_graph(checkpoint) if architecture.vision else None
    checkpoint.check_unused_tensors()
    return CheckpointGraphs(checkpoint, architecture, decoder, encoder)


def get_stored_module(weight: WeightRef) -> str:
    """Return the module on disk that holds `weight`: its name, without the index of a layer in a stack."""
    return weight.name.partition("[")[0]
