"""The results of the Python API, under vLLM's names."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from lowbit.engine.logprobs import Logprob, Logprobs, PackedLogprobs

if TYPE_CHECKING:
    from lowbit.engine.messages import EngineRequest, FinishReason, Update
    from lowbit.text.tokenizer import Tokenizer


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    num_cached_tokens: int = 0
    error: str | None = None

    @classmethod
    def from_request(cls, request: EngineRequest) -> Self:
        """Return the result before any update."""
        outputs = [CompletionOutput(index) for index in range(request.params.n)]
        if request.params.logprobs is not None:
            for output in outputs:
                output.logprobs, output.cumulative_logprob = [], 0.0
        return cls(request.request_id, request.prompt, request.prompt_token_ids, outputs)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)

    def add_update(self, update: Update) -> None:
        output = self.outputs[update.index]
        output.text += update.text
        output.token_ids += update.token_ids
        output.finish_reason, output.stop_reason = update.finish_reason, update.stop_reason
        self.num_cached_tokens, self.error = update.num_cached_tokens, update.error
        if update.prompt_logprobs is not None:
            self.prompt_logprobs = update.prompt_logprobs
        if update.logprobs and output.logprobs is not None and output.cumulative_logprob is not None:
            output.logprobs += update.logprobs
            for token_id, entries in zip(update.token_ids, update.logprobs, strict=True):
                output.cumulative_logprob += entries[token_id].logprob


def decode_logprobs(entries: Logprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """Return `entries` as a dictionary. With a `tokenizer`, set each `decoded_token`."""
    decoded = dict(entries.items())
    if tokenizer:
        for token_id, entry in decoded.items():
            entry.decoded_token = tokenizer.token_bytes(token_id).decode(errors="replace")
    return decoded


def unpack_logprobs(update: Update, tokenizer: Tokenizer | None) -> None:
    """Decode each `PackedLogprobs` of `update` in place, since a request's sequences share `prompt_logprobs`."""
    if update.logprobs:
        _unpack_positions(update.logprobs, tokenizer)
    if update.prompt_logprobs:
        _unpack_positions(update.prompt_logprobs, tokenizer)


def _unpack_positions(positions: list[Logprobs] | list[Logprobs | None], tokenizer: Tokenizer | None) -> None:
    for index in range(len(positions)):
        if isinstance(entries := positions[index], PackedLogprobs):
            positions[index] = decode_logprobs(entries, tokenizer)
