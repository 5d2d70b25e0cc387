"""/v1/completions"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import Field, ValidationError, field_validator
from pydantic import ValidatorFunctionWrapHandler as Handler
from pydantic_core import PydanticCustomError

from lowbit.api.llm import LLM
from lowbit.core.quota import get_quota
from lowbit.engine.logprobs import Logprobs
from lowbit.engine.messages import EngineRequest, Update
from lowbit.server.apis.choices import ChoicesBody, ChoicesResponseBuilder, sort_by_rank
from lowbit.server.apis.conversation import ServedModel
from lowbit.server.apis.schemas import Items, Json, TokenIds
from lowbit.server.encoding import map_lazily
from lowbit.server.errors import HttpError
from lowbit.text.detokenizer import IncrementalDetokenizer
from lowbit.text.tokenizer import Tokenizer

MAX_SEQUENCES = 1024
"""Of one request: its prompts times `n`."""


class CompletionBody(ChoicesBody):
    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    max_tokens: int | None = 16
    """Null generates until an end token."""
    logprobs: int | None = Field(None, ge=0)
    echo: bool | None = None
    add_special_tokens: bool | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _merge_union_errors(cls, prompt: Any, validate: Handler) -> Any:
        try:
            return validate(prompt)
        except ValidationError:
            raise PydanticCustomError("prompt", "Input should be text, token ids, or a list of either") from None

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    @property
    def num_sequences(self) -> int:
        return len(self.prompts) * super().num_sequences

    def check_fields(self) -> None:
        super().check_fields()
        if self.num_sequences > MAX_SEQUENCES:
            message = (
                f"Prompts times n is {self.num_sequences}, and the limit is {MAX_SEQUENCES}. Send fewer at a time."
            )
            raise HttpError(400, message, param="prompt")


class CompletionResponseBuilder(ChoicesResponseBuilder):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, served_model: ServedModel, body: CompletionBody, model: str) -> None:
        llm = served_model.llm
        overrides: dict[str, Any] = {"logprobs": body.logprobs, "max_tokens": body.max_tokens}
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            overrides["prompt_logprobs"] = max(body.logprobs or 0, body.prompt_logprobs or 0)
        prompts = (_make_prompt(llm, body, prompt) for prompt in body.prompts)
        requests = served_model.make_requests(prompts, body.get_sampling_keywords() | overrides, body.cache_salt)
        super().__init__(body, model, requests, served_model.tokenizer)
        self._echoes = {
            request.request_id: get_quota().run_work("text", 0, partial(self._get_prompt_text, request))
            for request in (requests if body.echo else ())
        }
        self._trackers: dict[int, _OffsetTracker] = {}

    def build_content(self, update: Update, index: int, *, is_first: bool) -> Json:
        request = self._requests_by_id[update.request_id]
        echo = self._echoes.get(update.request_id) if is_first else None
        text = (echo or "") + update.text
        if self._params.logprobs is None:
            return {"text": text, "logprobs": None}

        tokens: list[int] = update.token_ids
        positions: list[Logprobs | None] = list(update.logprobs or ())
        if is_first:
            self._trackers[index] = _OffsetTracker(
                self._tokenizer, request.prompt_token_ids, self._params.skip_special_tokens
            )
            self._trackers[index].offset = len(echo or "")
        offsets = list(map(self._trackers[index].advance, tokens))
        if echo is not None:
            tokens = request.prompt_token_ids + tokens
            positions = (update.prompt_logprobs or []) + positions
            offsets = self._find_offsets(echo, request.prompt_token_ids) + offsets
        pairs = list(zip(tokens, positions, strict=True))
        logprobs = {
            "tokens": list(map(self._format_token, tokens)),
            "token_logprobs": [entries and entries[token].logprob for token, entries in pairs],
            "top_logprobs": map_lazily(self._format_top_logprobs, tokens, positions),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def find_text_delta(self, choice: Json) -> tuple[Json, str]:
        return choice, "text"

    def _format_top_logprobs(self, token: int, entries: Logprobs | None) -> dict[str, float] | None:
        if entries is None:
            return None
        top: dict[str, float] = {}
        for token_id, entry in [*sort_by_rank(entries)[: self._params.logprobs], (token, entries[token])]:
            top.setdefault(self._format_token(token_id), entry.logprob)  # two tokens may have the same text
        return top

    def _get_prompt_text(self, request: EngineRequest) -> str:
        if request.prompt is None and self._tokenizer:
            return self._tokenizer.decode(request.prompt_token_ids, self._params.skip_special_tokens)
        return request.prompt or ""

    def _find_offsets(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Return each token's offset in `text`, which contains a special token only if the prompt had its text."""
        tracker = _OffsetTracker(self._tokenizer, (), skip_special_tokens=True)
        offsets = []
        for token in tokens:
            offsets.append(min(tracker.advance(token), len(text)))
            if self._tokenizer and token in self._tokenizer.pieces.special_ids:
                token_text = self._tokenizer.decode([token])
                tracker.offset += len(token_text) if text.startswith(token_text, tracker.offset) else 0
        return offsets


class _OffsetTracker:
    """Tracks the character offset of each token. Tokens that share a character all have its offset."""

    def __init__(self, tokenizer: Tokenizer | None, prompt_token_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self.offset = 0
        self._stream = tokenizer and IncrementalDetokenizer(
            tokenizer, prompt_token_ids, skip_special_tokens=skip_special_tokens
        )

    def advance(self, token: int) -> int:
        start = self.offset
        self.offset += len(self._stream.push(token)) if self._stream else 0
        return start


def _make_prompt(llm: LLM, body: CompletionBody, prompt: str | list[int]) -> Json:
    if not isinstance(prompt, str):
        return {"prompt_token_ids": prompt}
    if body.add_special_tokens is False:
        return {"prompt": prompt, "prompt_token_ids": llm.encode_prompt(prompt, add_special_tokens=False)}
    return {"prompt": prompt}
