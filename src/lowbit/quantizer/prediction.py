"""The multi-token prediction layers of a checkpoint, which lowbit does not run but `convert` must keep."""

from contextlib import suppress

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.weight import WeightRef, WeightRole
from lowbit.models import read_architecture


def open_prediction_layers(graphs: CheckpointGraphs) -> list[WeightRef]:
    """Return the quantized linear layers of the modules that are stored after the last decoder layer.

    A layer that is not recognized is omitted, so its tensors are copied if they are float, and refused otherwise.
    """
    checkpoint = graphs.checkpoint
    architecture = graphs.architecture
    stack_name = graphs.decoder.layer_names[0].rpartition(".")[0]
    stop = architecture.num_layers
    while checkpoint.has_tensor(f"{stack_name}.{stop}"):
        stop += 1
    layer_indices = range(architecture.num_layers, stop)
    if not layer_indices:
        return []

    model_layers = set(checkpoint.opened_weights)
    with suppress(LowbitError):
        config = Config(checkpoint.config.origin, {**checkpoint.config.values, "num_hidden_layers": stop})
        read_architecture(config).build_graph(checkpoint)
    hidden_size = architecture.hidden_size
    extra_layers = [
        ("eh_proj", (hidden_size, 2 * hidden_size), WeightRole.LINEAR),
        ("embed_tokens", (architecture.vocab_size, hidden_size), WeightRole.EMBEDDING),
        ("shared_head.head", (architecture.vocab_size, hidden_size), WeightRole.HEAD),
    ]
    for index in layer_indices:
        for name, shape, role in extra_layers:
            with suppress(LowbitError):
                checkpoint.open_weight(f"{stack_name}.{index}.{name}", shape, role)
    layers = (layer for name, layer in checkpoint.opened_weights.items() if name not in model_layers)
    return [layer for layer in layers if layer.scheme.kind != "float"]
