"""Idefics3 (Laurençon et al. 2024, "Building and better understanding vision-language models"): SigLIP and Llama."""

from dataclasses import dataclass
from typing import override

import numpy as np

from lowbit.core.arrays import Array
from lowbit.core.batch import EncoderBatch, Segments
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.core.weight import WeightRole
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.ops import ConcatRows, Embedding, Value
from lowbit.graph.specs import Activation
from lowbit.models import llama
from lowbit.models.config import (
    MAX_COUNT,
    MAX_SIZE,
    read_activation,
    read_choice,
    read_num_heads,
    read_positive,
    read_size,
    read_token_id,
)
from lowbit.models.decoder import DecoderConfig, ModelFamily
from lowbit.models.vision import FRAMES, PATCHES, VisionEncoder, compute_frame_starts, compute_patch_coordinates


class IdeficsConfig(llama.LlamaConfig):
    root_names = ("model.text_model",)


@dataclass(frozen=True)
class IdeficsEncoder(VisionEncoder):
    table_length: int
    """The learned positions form a square of `table_length` by `table_length` patches."""
    norm_eps: float
    activation: Activation

    @override
    def check_item(self, item: MultimodalItem) -> None:
        super().check_item(item)
        if item.grid[1] != item.grid[2]:
            raise LowbitError(
                f"An image's grid is {list(item.grid)}, but this model takes square tiles. Pass the image itself."
            )

    @override
    def make_batch(self, item: MultimodalItem) -> tuple[EncoderBatch, Array]:
        num_tiles, tile_length, _ = item.grid
        # In a tile of another size than the table's, a patch takes the position in which it begins (NaViT).
        coordinates = compute_patch_coordinates(tile_length, tile_length, self.merge_size)
        rows, columns = coordinates * self.table_length // tile_length
        position_ids = np.tile(rows * self.table_length + columns, num_tiles).astype(np.int32)
        segments = {FRAMES: Segments(compute_frame_starts(item.grid))}
        return EncoderBatch({PATCHES: item.patches}, segments, position_ids), np.arange(self.count_tokens(item))

    @override
    def build_stem(self, model: GraphBuilder) -> Value:
        embeddings = model.get_scope("model.vision_model.embeddings")
        x = self._embed_patches(embeddings, "patch_embedding", bias=True)
        table = embeddings.open_weight(
            "position_embedding", self.table_length**2, self.hidden_size, role=WeightRole.VISION_EMBEDDING
        )
        return Embedding(table) + x

    @override
    def get_layer_stack(self, model: GraphBuilder) -> GraphBuilder:
        return model.get_scope("model.vision_model.encoder.layers")

    @override
    def build_layer(self, layer: GraphBuilder, residual: Value) -> Value:
        x = layer.apply_layer_norm("layer_norm1", residual, eps=self.norm_eps)
        query = layer.apply_column_linear("self_attn.q_proj", x, self.hidden_size, bias=True)
        key = layer.apply_column_linear("self_attn.k_proj", x, self.hidden_size, bias=True)
        value = layer.apply_column_linear("self_attn.v_proj", x, self.hidden_size, bias=True)
        x = self._apply_attention(query, key, value, FRAMES)
        residual = residual + layer.apply_row_linear("self_attn.out_proj", x, self.hidden_size, bias=True)

        x = layer.apply_layer_norm("layer_norm2", residual, eps=self.norm_eps)
        x = layer.apply_column_linear("mlp.fc1", x, self.intermediate_size, bias=True)
        x = layer.apply_activation(x, self.activation)
        return residual + layer.apply_row_linear("mlp.fc2", x, self.hidden_size, bias=True)

    @override
    def build_merger(self, model: GraphBuilder, x: Value) -> Value:
        x = model.apply_layer_norm("model.vision_model.post_layernorm", x, eps=self.norm_eps)
        x = ConcatRows(x, self.merge_size**2)  # the pixel shuffle, since a token's patches are consecutive
        return model.apply_linear("model.connector.modality_projection.proj", x, self.output_size)


def read_encoder(config: Config, decoder: DecoderConfig) -> IdeficsEncoder:
    read_choice(config.section("text_config"), "model_type", ("llama",), "llama")
    vision = config.section("vision_config")
    hidden_size = read_size(vision, "hidden_size", MAX_SIZE, 1152)
    patch_size = read_size(vision, "patch_size", MAX_COUNT, 32)
    table_length = read_size(vision, "image_size", MAX_COUNT, 224) // patch_size
    if table_length < 1:
        raise vision.error("image_size", f"must be at least one patch's {patch_size} pixels")
    return IdeficsEncoder(
        image_token_id=read_token_id(config, "image_token_id", 128257, decoder.vocab_size),
        video_token_id=None,
        patch_shape=(read_size(vision, "num_channels", MAX_COUNT, 3), patch_size, patch_size),
        merge_size=read_size(config, "scale_factor", MAX_COUNT, 2),
        num_layers=read_size(vision, "num_hidden_layers", MAX_COUNT, 12),
        hidden_size=hidden_size,
        num_heads=read_num_heads(vision, "num_attention_heads", 16, hidden_size),
        intermediate_size=read_size(vision, "intermediate_size", MAX_SIZE, 3072),
        output_size=decoder.hidden_size,
        table_length=table_length,
        norm_eps=read_positive(vision, "layer_norm_eps", 1e-6),
        activation=read_activation(vision, "hidden_act", Activation.GELU_TANH, Activation.GELU),
    )


FAMILIES = (
    ModelFamily(
        "Idefics3ForConditionalGeneration",
        "idefics3",
        IdeficsConfig,
        llama.build_model,
        llama.DEFAULTS,
        has_text_config=True,
        read_vision=read_encoder,
    ),
)
