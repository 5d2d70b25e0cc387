"""One step of work, as the engine hands it to a back end, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lowbit.core.arrays import Array

BLOCK_TOKENS = 32
"""Tokens in one block of the paged cache."""

PENDING_TOKEN = -1
"""In `Batch.input_ids`: the token that the previous step sampled for this sequence slot, still on the device."""

IMAGE_EMBEDDINGS = "image_embeddings"
"""The input that holds a vision encoder's outputs."""


class InputRows(NamedTuple):
    row_indices: Array
    """int32 [M], ascending. For an `Input` operation, every row."""
    values: Array
    """float32 [M, size]"""


@dataclass(frozen=True)
class Batch:
    """The new tokens of S sequences, concatenated as T rows, for a model with G cache groups. Arrays are int32."""

    input_ids: Array
    """[T]"""
    positions: Array
    """[T], each token's index in its sequence. A sequence's new tokens are consecutive."""
    query_start_loc: Array
    """[S + 1]: sequence s has rows `query_start_loc[s]` to `query_start_loc[s + 1]`, at least one."""
    sequence_slots: Array
    """[S], distinct and below `BatchLimits.num_sequences`. A sequence keeps its slot while it runs."""
    block_tables: Array
    """[G, S, B]: in group g, position p of sequence s is cached in block `block_tables[g, s, p // BLOCK_TOKENS]`.

    Entries past a sequence's end are 0, and so may be those before the window of its first new token. Block 0 may hold
    anything, NaN included.
    """
    logits_indices: Array
    """[L], ascending: the rows whose logits are needed. It may be empty."""
    rope_positions: Array | None = None
    """[3, T]: time, row and column, for a rope with `axes`. None is `positions` on all three."""
    inputs: Mapping[str, InputRows] = field(default_factory=dict)
    """By the name of an `Input` or `MergeRows` operation."""


@dataclass(frozen=True)
class BatchLimits:
    """The largest step that a back end must be ready for, and the size of its cache."""

    num_tokens: int
    num_sequences: int
    num_logit_rows: int
    context_length: int
    num_blocks: int


@dataclass(frozen=True, eq=False)
class Segments:
    """Runs of an encoder's rows. A row attends to every row of its own run, and to no other."""

    starts: Array
    """int32 [S + 1]. No run is empty."""
    rotation: Array | None = None
    """Each row's `Rope.compute_rotation` over a whole head, for pairs (i, i + d/2). None applies no rope."""


@dataclass(frozen=True, eq=False)
class EncoderBatch:
    """The N rows of an encoder's input."""

    inputs: Mapping[str, Array]
    """float32 [N, size] for each `Input` operation."""
    segments: Mapping[str, Segments]
    input_ids: Array | None = None
    """int32 [N], for an `Embedding`."""


class RowSampling(NamedTuple):
    """How to choose a token from a row of logits. The default takes the argmax."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    uniform: float = 0.0
    """In [0, 1): where the token lies among the probabilities that the filters leave, in the order of their ids."""


class SamplingMetadata(NamedTuple):
    """The default takes each row's argmax."""

    rows: Sequence[RowSampling] | None = None
    """[L]"""
    host_rows: Sequence[int] = ()
    """The rows whose logits the host will read."""
    num_token_ids: int | None = None
    """Columns from this one on are padding, which a device must not choose."""


class StepOutput(NamedTuple):
    token_ids: list[int]
    """[L], with -1 for a row that is not finite."""
    logits: Array
    """float32 [L, V], of which only `host_rows` need be filled. Without overlap, valid until the next step."""
