"""Qwen2.5-VL (Bai et al. 2025, "Qwen2.5-VL Technical Report", section 2.1): a windowed encoder, and Qwen2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from lowbit.core.arrays import Array, ceil_div
from lowbit.core.batch import EncoderBatch, Segments
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.graph.builder import GraphBuilder
from lowbit.graph.ops import ConcatRows, Value
from lowbit.graph.specs import Activation, Rope
from lowbit.models import llama, qwen
from lowbit.models.config import (
    MAX_COUNT,
    MAX_SIZE,
    find_key,
    read_activation,
    read_choice,
    read_integers,
    read_num_heads,
    read_positive,
    read_size,
    read_token_id,
)
from lowbit.models.decoder import DecoderConfig, ModelFamily
from lowbit.models.layers import Mlp, read_head_dim
from lowbit.models.rope import RopeConfig, read_multimodal_rope
from lowbit.models.vision import FRAMES, PATCHES, VisionEncoder, compute_frame_starts, compute_patch_coordinates

WINDOWS = "windows"
"""The segments that each hold one attention window."""
_NORM_EPS = 1e-6
_MAX_VIDEO_POSITIONS = 1 << 22


class QwenVlConfig(qwen.Qwen2Config):
    root_names = ("model", "model.language_model")

    @override
    def read_rope(self, config: Config) -> RopeConfig:
        return read_multimodal_rope(config, read_head_dim(config), default_theta=1e6)


@dataclass(frozen=True)
class QwenEncoder(VisionEncoder):
    window_size: int
    """A window is a square of `window_size` by `window_size` tokens."""
    full_attention_layers: frozenset[int]
    """These attend over a frame, and the others within windows."""
    activation: Activation
    rope_theta: float
    tokens_per_second: float

    @override
    def check_item(self, item: MultimodalItem) -> None:
        super().check_item(item)
        seconds = item.seconds_per_step
        max_seconds = _MAX_VIDEO_POSITIONS / self.tokens_per_second
        if seconds is not None and not 0 <= seconds * item.grid[0] <= max_seconds:
            raise LowbitError(
                f"A video has {item.grid[0]} steps of {seconds} s, but must last between 0 and {max_seconds:.0f} s. "
                "Check its frame rate."
            )

    @override
    def compute_positions(self, length: int, placeholders: Sequence[tuple[int, MultimodalItem]]) -> Array:
        # Text counts up on all three axes, from one past the largest position before it.
        positions = np.empty((3, length), np.int32)
        text_start = 0
        next_position = 0
        for offset, item in placeholders:
            positions[:, text_start:offset] = next_position + np.arange(offset - text_start)
            item_positions = next_position + offset - text_start + self._compute_item_positions(item)
            text_start = offset + item_positions.shape[1]
            positions[:, offset:text_start] = item_positions
            next_position = item_positions.max() + 1
        positions[:, text_start:] = next_position + np.arange(length - text_start)
        return positions

    def _compute_item_positions(self, item: MultimodalItem) -> Array:
        """Return each token's time, row and column. Time is absolute, so it encodes a video's frame rate."""
        positions = self._compute_token_coordinates(item)
        if item.seconds_per_step is not None:
            # In float32 as in training, since the rounding decides which integer a time is truncated to.
            positions_per_step = np.float32(item.seconds_per_step) * np.float32(self.tokens_per_second)
            positions[0] = positions[0].astype(np.float32) * positions_per_step
        return positions

    def _compute_token_coordinates(self, item: MultimodalItem) -> Array:
        num_frames, height, width = item.grid
        return np.indices((num_frames, height // self.merge_size, width // self.merge_size)).reshape(3, -1)

    @override
    def make_batch(self, item: MultimodalItem) -> tuple[EncoderBatch, Array]:
        """Sort the tokens by window. Windows tile a frame from the top left, so those at an edge may be smaller."""
        _, height, width = item.grid
        patches_per_token = self.merge_size**2
        num_window_rows = ceil_div(height // self.merge_size, self.window_size)
        num_window_columns = ceil_div(width // self.merge_size, self.window_size)
        frames, rows, columns = self._compute_token_coordinates(item)
        window_rows = frames * num_window_rows + rows // self.window_size
        window_ids = window_rows * num_window_columns + columns // self.window_size
        token_order = window_ids.argsort(kind="stable")
        patch_order = (token_order[:, None] * patches_per_token + np.arange(patches_per_token)).ravel()

        frame_rotation = self._make_rope().compute_rotation(compute_patch_coordinates(height, width, self.merge_size))
        rotation = frame_rotation[patch_order % (height * width)]
        window_starts = np.cumsum([0, *np.bincount(window_ids) * patches_per_token], dtype=np.int32)
        segments = {
            FRAMES: Segments(compute_frame_starts(item.grid), rotation),
            WINDOWS: Segments(window_starts, rotation),
        }
        return EncoderBatch({PATCHES: item.patches[patch_order]}, segments), token_order.argsort()

    def _make_rope(self) -> Rope:
        """Return a rope that rotates half of a head's pairs by the patch's row, and half by its column."""
        num_pairs = self.hidden_size // self.num_heads // 4
        frequencies = self.rope_theta ** -(np.arange(num_pairs) / num_pairs)
        return Rope(np.tile(frequencies, 2).astype(np.float32), axes=np.repeat([0, 1], num_pairs))

    @override
    def build_stem(self, model: GraphBuilder) -> Value:
        return self._embed_patches(_get_root(model), "patch_embed.proj", bias=False)

    @override
    def get_layer_stack(self, model: GraphBuilder) -> GraphBuilder:
        return _get_root(model).get_scope("blocks")

    @override
    def build_layer(self, layer: GraphBuilder, residual: Value) -> Value:
        size = self.hidden_size
        x = layer.apply_rms_norm("norm1", residual, eps=_NORM_EPS)
        qkv = layer.apply_column_linear("attn.qkv", x, 3 * size, bias=True)
        query, key, value = layer.split_columns(qkv, size, size, size)
        segments = FRAMES if layer.layer_index in self.full_attention_layers else WINDOWS
        x = self._apply_attention(query, key, value, segments)
        residual = residual + layer.apply_row_linear("attn.proj", x, size, bias=True)

        x = layer.apply_rms_norm("norm2", residual, eps=_NORM_EPS)
        return residual + Mlp(self.intermediate_size, self.activation, bias=True).build(layer, x)

    @override
    def build_merger(self, model: GraphBuilder, x: Value) -> Value:
        merger = _get_root(model).get_scope("merger")
        x = merger.apply_rms_norm("ln_q", x, eps=_NORM_EPS)
        x = ConcatRows(x, self.merge_size**2)
        x = merger.apply_column_linear("mlp.0", x, x.size, bias=True)
        x = merger.apply_activation(x, Activation.GELU)
        return merger.apply_row_linear("mlp.2", x, self.output_size, bias=True)


def _get_root(model: GraphBuilder) -> GraphBuilder:
    return model.get_scope("model.visual" if model.has_tensor("model.visual") else "visual")


def read_encoder(config: Config, decoder: DecoderConfig) -> QwenEncoder:
    vision = config.section("vision_config")
    hidden_size = read_size(vision, "hidden_size", MAX_SIZE, 3584)
    num_heads = read_num_heads(vision, "num_heads", 16, hidden_size)
    head_dim = hidden_size // num_heads
    if head_dim % 4:
        raise vision.error("num_heads", f"gives heads of {head_dim} values, but rope needs a multiple of 4")
    output_size = vision.size("out_hidden_size", 3584)
    if output_size != decoder.hidden_size:
        raise vision.error(
            "out_hidden_size", f"is {output_size}, but the language model's hidden size is {decoder.hidden_size}"
        )
    num_channels = read_size(vision, find_key(vision, "in_channels", "in_chans"), MAX_COUNT, 3)
    patch_size = read_size(vision, "patch_size", MAX_COUNT, 14)
    merge_size = read_size(vision, "spatial_merge_size", MAX_COUNT, 2)
    window_size = read_size(vision, "window_size", MAX_SIZE, 112) // (patch_size * merge_size)
    if window_size < 1:
        raise vision.error("window_size", f"must be at least one token's {patch_size * merge_size} pixels")
    rope = vision.section("rope_parameters")
    read_choice(rope, "rope_type", ("axial", "default"), "axial")
    return QwenEncoder(
        image_token_id=read_token_id(config, "image_token_id", 151655, decoder.vocab_size),
        video_token_id=read_token_id(config, "video_token_id", 151656, decoder.vocab_size),
        patch_shape=(num_channels, read_size(vision, "temporal_patch_size", MAX_COUNT, 2), patch_size, patch_size),
        merge_size=merge_size,
        num_layers=read_size(vision, "depth", MAX_COUNT, 32),
        hidden_size=hidden_size,
        num_heads=num_heads,
        intermediate_size=read_size(vision, "intermediate_size", MAX_SIZE, 3420),
        output_size=output_size,
        window_size=window_size,
        full_attention_layers=frozenset(read_integers(vision, "fullatt_block_indexes", [7, 15, 23, 31])),
        activation=read_activation(vision, "hidden_act", Activation.SILU),
        rope_theta=read_positive(rope if "rope_theta" in rope else vision, "rope_theta", 1e4),
        tokens_per_second=read_positive(vision, "tokens_per_second", 4.0),
    )


_DEFAULTS = qwen.DEFAULTS | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
}

FAMILIES = (
    ModelFamily(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        QwenVlConfig,
        llama.build_model,
        _DEFAULTS,
        has_text_config=True,
        read_vision=read_encoder,
    ),
)
