"""A model's forward pass over many windows of tokens, with one layer in memory at a time."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from lowbit.backends import create_backend
from lowbit.core.arrays import Array, ceil_div
from lowbit.core.batch import BLOCK_TOKENS, Batch, BatchLimits, InputRows
from lowbit.graph.backend import ModelRunner, Precision
from lowbit.graph.model_graph import LOGITS, ModelGraph
from lowbit.graph.ops import BEFORE_LAYERS
from lowbit.graph.sharding import slice_layers

STEP_TOKENS = 512
LOGIT_ROWS = 64


class LayerwiseRunner:
    """Runs `graph` on the CPU over `windows`, int32 [windows, length]. Construction runs the embedding."""

    def __init__(self, graph: ModelGraph, windows: Array, precision: Precision, num_threads: int) -> None:
        self._graph = graph
        self._token_ids = windows.reshape(-1)
        self._window_length = windows.shape[1]
        self._precision = precision
        self._num_threads = num_threads
        self.hidden_states: dict[str, Array] = {}
        """The outputs of the last layer that ran, by name: float32 [windows * length, size]."""
        self.run_layer(BEFORE_LAYERS)

    def run_layer(self, layer_index: int) -> None:
        layer = slice_layers(self._graph, range(layer_index, layer_index + 1))
        num_rows = len(self._token_ids)
        outputs = {name: np.empty((num_rows, value.size), np.float32) for name, value in layer.outputs.items()}
        step_tokens = min(STEP_TOKENS, self._window_length)
        with self._load_slice(layer, step_tokens, self._window_length, num_logit_rows=1) as runner:
            for window_start in range(0, num_rows, self._window_length):
                for position in range(0, self._window_length, step_tokens):
                    stop = min(position + step_tokens, self._window_length)
                    rows = slice(window_start + position, window_start + stop)
                    runner.submit_forward(self._make_batch(rows, position, needs_logits=False))
                    for name, values in outputs.items():
                        values[rows] = runner.get_output(name)
        self.hidden_states = outputs

    def iter_logits(self) -> Iterator[Array]:
        """Yield the logits of all rows, `LOGIT_ROWS` at a time. Each array is valid until the next."""
        num_layers = len(self._graph.layer_names)
        head = slice_layers(self._graph, range(num_layers, num_layers + 1))
        with self._load_slice(head, LOGIT_ROWS, LOGIT_ROWS, num_logit_rows=LOGIT_ROWS) as runner:
            for start in range(0, len(self._token_ids), LOGIT_ROWS):
                runner.submit_forward(self._make_batch(slice(start, start + LOGIT_ROWS), 0, needs_logits=True))
                yield runner.get_output(LOGITS)

    @contextmanager
    def _load_slice(
        self, graph: ModelGraph, step_tokens: int, context_length: int, num_logit_rows: int
    ) -> Iterator[ModelRunner]:
        num_blocks = self._make_block_tables(context_length).size
        with closing(create_backend("cpu", None, self._precision, self._num_threads)) as backend:
            runner = backend.load_graph(graph)
            runner.allocate_cache(BatchLimits(step_tokens, 1, num_logit_rows, context_length, num_blocks))
            yield runner

    def _make_batch(self, rows: slice, first_position: int, *, needs_logits: bool) -> Batch:
        token_ids = self._token_ids[rows]
        row_indices = np.arange(len(token_ids), dtype=np.int32)
        return Batch(
            input_ids=token_ids,
            positions=row_indices + np.int32(first_position),
            query_start_loc=np.array([0, len(token_ids)], np.int32),
            sequence_slots=np.zeros(1, np.int32),
            block_tables=self._make_block_tables(first_position + len(token_ids)),
            logits_indices=row_indices if needs_logits else row_indices[:0],
            inputs={name: InputRows(row_indices, values[rows]) for name, values in self.hidden_states.items()},
        )

    def _make_block_tables(self, num_tokens: int) -> Array:
        """Return [G, 1, B] distinct blocks, such that the tables of a shorter sequence are a prefix."""
        shape = ceil_div(num_tokens, BLOCK_TOKENS), 1, len(self._graph.cache_windows)
        return np.arange(np.prod(shape), dtype=np.int32).reshape(shape).T.copy()
