"""The plain data that passes between the engine and its callers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lowbit.core.arrays import Array
from lowbit.core.multimodal import MultimodalItem
from lowbit.engine.logprobs import Logprobs
from lowbit.engine.sampling_params import SamplingParams, StructuredOutputsParams
from lowbit.text.tokenizer import AssistantTurn

FinishReason = Literal["stop", "length", "error"]


class PlaceholderRange(NamedTuple):
    """An image or video, and the positions of its placeholder tokens in the prompt."""

    start: int
    stop: int
    mm_item: MultimodalItem


class ThinkingBudget(NamedTuple):
    """After `max_tokens`, the engine forces `end_marker` into a response that began with `start_marker`."""

    max_tokens: int
    start_marker: str
    end_marker: str
    is_open: bool
    """Whether the prompt already contains `start_marker`."""


@dataclass(frozen=True, eq=False)
class GrammarSpec:
    """The source of a grammar. Requests with the same object share one compilation."""

    structured_outputs: StructuredOutputsParams
    start_marker: str | None = None
    """The grammar applies once this text has been generated."""
    cache_salt: bytes = b""


@dataclass(frozen=True, eq=False, repr=False)
class EngineRequest:
    """One validated prompt."""

    request_id: str
    """Unique among unfinished requests."""
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    seed: int
    """That of `params`, or a random one."""
    client_id: str
    """Requests with equal ids are one client for fair scheduling."""
    bad_sequences: tuple[tuple[int, ...], ...] = ()
    """`params.bad_words` as token ids."""
    returns_prompt_logits: bool = False
    """Whether to return `Update.prompt_logits` instead of the log probabilities that `params` requests."""
    grammar: GrammarSpec | None = None
    mm_items: tuple[PlaceholderRange, ...] = ()
    rope_positions: Array | None = None
    """int32 [3, T], for a model with M-RoPE and a prompt with images."""
    thinking_budget: ThinkingBudget | None = None
    cache_salt: bytes = b""
    """Only requests with equal salts share cached prefixes and encoded images. Any length is allowed."""
    assistant_turn: AssistantTurn = field(default_factory=AssistantTurn)
    """How the chat template delimits the generated text."""


@dataclass(slots=True)
class Update:
    """The engine's output for one token of one of a request's `n` sequences. The last has a `finish_reason`."""

    request_id: str
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    """One for each of `token_ids`, if requested."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """For the entire prompt, in each sequence's first update, if requested. The first token has None."""
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token id that matched. None for the model's end tokens."""
    num_cached_tokens: int = 0
    """Prompt tokens that the request found in the prefix cache."""
    error: str | None = None
    """Why the request failed, with the `finish_reason` "error". All its unfinished sequences get one."""
    is_invalid_request: bool = False
    """Whether the request's parameters caused `error`, so that a retry would fail too."""
    prompt_logits: Array | None = None
    """float32 [T, V], in each sequence's first update, if requested."""


@dataclass(frozen=True)
class EngineStats:
    num_running: int
    num_waiting: int
    """Sequences, as in `num_running`."""
    cache_usage: float
    """The fraction of the cache's blocks that running sequences hold."""
    num_prefix_queries: int
    """Prompt tokens that were looked up in the prefix cache. This and the following counts are totals."""
    num_prefix_hits: int
    num_preemptions: int
    num_draft_tokens: int
    num_accepted_tokens: int
    stalled_seconds: float = 0.0
    """How long the current step has taken so far, or 0 when idle."""
