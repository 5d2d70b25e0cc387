"""What all vision encoders have in common: a stem over patches, a stack of layers, and a merger that makes tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import IMAGE_EMBEDDINGS, EncoderBatch
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.core.source import ModelSource
from lowbit.core.weight import WeightRole
from lowbit.graph.backend import EncoderRunner
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.model_graph import ModelGraph
from lowbit.graph.ops import EncoderAttention, Input, Linear, Value

PATCHES = "patches"
"""The name of an encoder's input."""
FRAMES = "frames"
"""The segments that each hold one frame of a video, or one tile of an image."""


@dataclass(frozen=True)
class VisionEncoder(ABC):
    """A vision encoder's validated settings, from which its graph can be built."""

    image_token_id: int
    video_token_id: int | None
    patch_shape: tuple[int, ...]
    """The axes of a row of `MultimodalItem.patches`."""
    merge_size: int
    """A token represents a square of `merge_size` by `merge_size` patches."""
    num_layers: int
    hidden_size: int
    num_heads: int
    intermediate_size: int
    output_size: int

    def count_tokens(self, item: MultimodalItem) -> int:
        return math.prod(item.grid) // self.merge_size**2

    def check_item(self, item: MultimodalItem) -> None:
        """Refuse an image or a video that was not preprocessed for this encoder."""
        hint = "Pass the image itself, or use this model's own processor."
        _, height, width = item.grid
        if min(item.grid) < 1 or height % self.merge_size or width % self.merge_size:
            raise LowbitError(
                f"An image's grid is {list(item.grid)}, but this model needs at least one frame, and a height and "
                f"a width that are positive multiples of {self.merge_size} patches. {hint}"
            )
        expected_shape = (math.prod(item.grid), math.prod(self.patch_shape))
        shape = item.patches.shape
        if shape != expected_shape:
            raise LowbitError(
                f"An image's pixel values have the shape {list(shape)}, but its grid of "
                f"{list(item.grid)} calls for {list(expected_shape)} in this model. {hint}"
            )
        if item.seconds_per_step is not None and self.video_token_id is None:
            raise LowbitError("This model takes no video. Pass some of its frames as images.")

    def compute_positions(self, length: int, placeholders: Sequence[tuple[int, MultimodalItem]]) -> Array | None:
        """Return `Batch.rope_positions`, int32 [3, length], for a prompt with each item's tokens from its offset on.

        Later tokens continue from the largest position plus 1. Return None if a token's position is its index.
        """
        return None

    def build_graph(self, source: ModelSource) -> ModelGraph:
        """Return the graph from patches to a row for each token. No weight is read."""
        model = GraphBuilder(source, role=WeightRole.VISION)
        x = self.build_stem(model)
        stack = self.get_layer_stack(model)
        layers = [stack.get_scope(index, layer_index=index) for index in range(self.num_layers)]
        for layer in layers:
            x = self.build_layer(layer, x)
        x = self.build_merger(GraphBuilder(source, layer_index=self.num_layers, role=WeightRole.VISION), x)
        return ModelGraph({IMAGE_EMBEDDINGS: x}, [layer.path for layer in layers])

    def encode(self, runner: EncoderRunner, item: MultimodalItem) -> Generator[None, None, Array]:
        """Return float32 [count_tokens(item), output_size], and yield whenever `runner` does."""
        batch, token_rows = self.make_batch(item)
        rows = yield from runner(batch)
        return rows[token_rows]

    @abstractmethod
    def make_batch(self, item: MultimodalItem) -> tuple[EncoderBatch, Array]:
        """Return the graph's input, and the index of the output row for each of the item's tokens."""

    @abstractmethod
    def build_stem(self, model: GraphBuilder) -> Value: ...

    @abstractmethod
    def get_layer_stack(self, model: GraphBuilder) -> GraphBuilder:
        """Return the module whose numbered children are the layers."""

    @abstractmethod
    def build_layer(self, layer: GraphBuilder, residual: Value) -> Value: ...

    @abstractmethod
    def build_merger(self, model: GraphBuilder, x: Value) -> Value: ...

    def _embed_patches(self, scope: GraphBuilder, name: str, *, bias: bool) -> Value:
        """Apply a convolution whose stride is its size, which is a linear layer of each patch."""
        weight = scope.open_weight(
            name, self.hidden_size, *self.patch_shape, role=WeightRole.VISION_EMBEDDING, bias=bias
        )
        return Linear(Input(PATCHES, math.prod(self.patch_shape)), weight)

    def _apply_attention(self, query: Value, key: Value, value: Value, segments: str) -> Value:
        head_dim = self.hidden_size // self.num_heads
        return EncoderAttention(query, key, value, segments, self.num_heads, head_dim**-0.5)


def compute_patch_coordinates(height: int, width: int, merge_size: int) -> Array:
    """Return the row and column of a frame's patches, [2, height * width], in the order of `MultimodalItem.patches`."""
    units = np.indices((height, width)).reshape(2, height // merge_size, merge_size, width // merge_size, merge_size)
    return units.swapaxes(2, 3).reshape(2, -1)


def compute_frame_starts(grid: tuple[int, int, int]) -> Array:
    num_frames, height, width = grid
    return np.arange(num_frames + 1, dtype=np.int32) * np.int32(height * width)
