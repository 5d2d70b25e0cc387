"""Finding every tensor that the loader would refuse, where the loader stops at the first."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lowbit.analysis.checkpoint_graphs import CheckpointGraphs
from lowbit.core.errors import LowbitError
from lowbit.core.weight import TensorRef, Weight, WeightRef, WeightRole
from lowbit.formats.source import Checkpoint
from lowbit.graph.model_graph import ModelGraph
from lowbit.models import Architecture


def find_problems(checkpoint: Checkpoint, architecture: Architecture) -> tuple[CheckpointGraphs, list[str]]:
    """Return the graphs and all error messages. If the model's structure is itself wrong, a graph is empty."""
    source = _ErrorCollector(checkpoint)
    decoder = ModelGraph({})
    encoder = None
    with source.collect_error():
        decoder = architecture.build_graph(source)
        encoder = architecture.vision.build_graph(source) if architecture.vision else None
        checkpoint.check_unused_tensors()
    return CheckpointGraphs(checkpoint, architecture, decoder, encoder), source.messages


class _ErrorCollector:
    """A `ModelSource` that records each error of `checkpoint`, and returns zeros in place of the invalid tensor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.messages: list[str] = []

    def has_tensor(self, name: str) -> bool:
        return self._checkpoint.has_tensor(name)

    def open_tensor(self, name: str, shape: tuple[int, ...]) -> TensorRef:
        with self.collect_error():
            return self._checkpoint.open_tensor(name, shape)
        return TensorRef(name, shape, 0, lambda: np.zeros(shape, np.float32))

    def open_weight(self, module: str, shape: tuple[int, ...], role: WeightRole, *, bias: bool = False) -> WeightRef:
        with self.collect_error():
            return self._checkpoint.open_weight(module, shape, role, bias=bias)
        return self._replace_module(module, shape, role)

    def open_stacked(self, module: str, count: int, shape: tuple[int, int], role: WeightRole) -> list[WeightRef]:
        with self.collect_error():
            return self._checkpoint.open_stacked(module, count, shape, role)
        return [self._replace_module(module, shape, role)] * count

    def skip_tensors(self, name: str) -> None:
        self._checkpoint.skip_tensors(name)

    @contextmanager
    def collect_error(self) -> Iterator[None]:
        try:
            yield
        except LowbitError as error:
            self.messages.append(str(error))

    def _replace_module(self, module: str, shape: tuple[int, ...], role: WeightRole) -> WeightRef:
        self.skip_tensors(module)  # or its other tensors would be reported as unused
        zeros = np.broadcast_to(np.float16(0), shape).reshape(shape[0], -1)
        return WeightRef.from_weight(Weight.from_floats(module, zeros), role)
