"""Validating and tokenizing a caller's prompts into `EngineRequest`s."""

import hashlib
import random
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from lowbit.api.multimodal_inputs import Media, MediaReader
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.quota import get_quota
from lowbit.core.validation import refuse_keywords
from lowbit.engine.grammar_cache import GrammarCache
from lowbit.engine.messages import EngineRequest, GrammarSpec, PlaceholderRange
from lowbit.engine.sampling_params import SamplingParams, StructuredOutputsParams
from lowbit.text.tokenizer import AssistantTurn, Tokenizer, make_missing_tokenizer_error
from lowbit.text.windows import iter_token_ids

Prompt = str | list[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `_PROMPT_KEYS`, where `prompt_token_ids` takes precedence over `prompt`."""

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt", "assistant_turn")

MAX_CACHE_SALT_CHARACTERS = 1024

_TOKENIZER_BYTES_PER_BYTE = 256
_BYTES_PER_TOKEN = 48  # a Python integer, and a pointer in each of two lists
_BYTES_PER_SEQUENCE = 4096
_BYTES_PER_GRAMMAR_CHARACTER, _BYTES_PER_GRAMMAR_COPY_CHARACTER = 256, 8


@dataclass(frozen=True)
class _SharedParams:
    """What all prompts with the same `SamplingParams` share."""

    params: SamplingParams
    bad_sequences: tuple[tuple[int, ...], ...]
    grammar_characters: int


@dataclass
class InputProcessor:
    """Safe to share between threads."""

    directory: Path
    tokenizer: Tokenizer | None
    vocab_size: int
    context_length: int
    max_logprobs: int
    seeds: random.Random
    end_ids: frozenset[int]
    media: MediaReader | None
    grammars: GrammarCache | None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise make_missing_tokenizer_error(self.directory)
        return self.tokenizer

    def read_media(self, data: Any, kwargs: Any = None, *, urls: bool = False) -> Media:
        if isinstance(data, Media):  # from `chat_prompt`
            return data
        if data is None or (isinstance(data, Mapping) and not data):
            return Media({})
        if self.media is None:
            raise LowbitError(
                "This model reads only text, so it takes no image or video, in messages or in multi_modal_data. "
                "Leave them out, or use a vision-language model."
            )
        return self.media.read(data, kwargs, self.context_length, urls=urls)

    def expand_text(self, text: str, media: Media) -> str:
        return self.media.expand_text(text, media) if self.media and media.items else text

    def iter_token_ids(self, text: str, *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yield consecutive runs of the ids of `text`, using bounded memory for a text of any length."""
        return iter_token_ids(self._encode_window, text, add_special_tokens)

    def encode_text(self, text: str, media: Media, *, add_special_tokens: bool) -> list[int]:
        """Stop tokenizing, and raise, once the ids exceed the context."""
        token_ids: list[int] = []
        for run in self.iter_token_ids(self.expand_text(text, media), add_special_tokens=add_special_tokens):
            if run and len(token_ids) > self.context_length:
                raise LowbitError(
                    f"The prompt has more than {len(token_ids)} tokens, but the context holds {self.context_length}. "
                    "Shorten the prompt, or raise max_model_len."
                )
            get_quota().charge_bytes(len(run) * _BYTES_PER_TOKEN)
            token_ids += run
        return token_ids

    def iter_requests(
        self, prompts: Iterable[Prompt], params_list: Iterable[SamplingParams], cache_namespace: bytes = b""
    ) -> Iterator[EngineRequest]:
        """Yield one request for each prompt, all with one new `client_id`.

        A `SamplingParams` object that occurs several times is copied and compiled once.
        """
        client_id = uuid.uuid4().hex
        # Keyed by identity. The values keep the originals alive, so that no id is reused.
        copies: dict[int, tuple[SamplingParams, _SharedParams]] = {}
        grammars: dict[tuple[int, bytes], GrammarSpec | None] = {}
        for prompt, original in zip(prompts, params_list, strict=False):
            if id(original) not in copies:
                copies[id(original)] = original, self._share_params(original)
            shared = copies[id(original)][1]
            params, cache_salt = shared.params, _derive_cache_salt(cache_namespace, prompt)
            if (id(original), cache_salt) not in grammars:
                grammars[id(original), cache_salt] = self._compile_grammar(params, cache_salt)
            get_quota().charge_bytes(params.n * shared.grammar_characters * _BYTES_PER_GRAMMAR_COPY_CHARACTER)
            text, token_ids, placeholders, positions = self._prepare_prompt(prompt, params)
            yield EngineRequest(
                uuid.uuid4().hex,
                text,
                token_ids,
                params,
                self.seeds.getrandbits(64) if params.seed is None else params.seed,
                client_id,
                bad_sequences=shared.bad_sequences,
                grammar=grammars[id(original), cache_salt],
                mm_items=placeholders,
                rope_positions=positions,
                cache_salt=cache_salt,
                assistant_turn=self._read_turn(prompt, token_ids),
            )

    def _encode_window(self, text: str, add_special_tokens: bool) -> list[int]:
        workspace_bytes = len(text.encode(errors="surrogatepass")) * _TOKENIZER_BYTES_PER_BYTE
        encode = partial(self.require_tokenizer().encode_prompt, text, add_special_tokens=add_special_tokens)
        return get_quota().run_work("text", workspace_bytes, encode)

    def _share_params(self, params: SamplingParams) -> _SharedParams:
        if not isinstance(params, SamplingParams):
            raise LowbitError(f"sampling_params must be lowbit's SamplingParams, not {type(params).__name__}.")
        params = get_quota().run_work("text", 0, params.clone)
        self._check_params(params)
        grammar_characters = _count_grammar_characters(params)
        get_quota().charge_bytes(grammar_characters * _BYTES_PER_GRAMMAR_CHARACTER)
        return _SharedParams(params, self._encode_bad_words(params.bad_words), grammar_characters)

    def _prepare_prompt(
        self, prompt: Prompt, params: SamplingParams
    ) -> tuple[str | None, list[int], tuple[PlaceholderRange, ...], Array | None]:
        """Return the text, the token ids, the images with their token ranges, and the M-RoPE positions."""
        quota = get_quota()
        text, input_ids, media = self._read_prompt(prompt)
        self._check_length(len(input_ids), params)
        # Each sequence copies the list of ids.
        quota.charge_bytes(params.n * (sys.getsizeof(input_ids) + _BYTES_PER_SEQUENCE))
        token_ids = quota.run_work("text", 0, partial(self._check_token_ids, "The prompt", input_ids))
        if self.media is None:
            return text, token_ids, (), None
        token_ids = self.media.expand_ids(token_ids, media, self.tokenizer)
        self._check_length(len(token_ids), params)
        placeholders = self.media.find_placeholders(token_ids, media)
        starts = [(start, mm_item) for start, _, mm_item in placeholders]
        positions = self.media.vision.compute_positions(len(token_ids), starts) if placeholders else None
        return text, token_ids, placeholders, positions

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, Collection[Any], Media]:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif isinstance(prompt, list):
            prompt = {"prompt_token_ids": prompt}
        if isinstance(prompt, Mapping):
            refuse_keywords("A prompt", prompt, _PROMPT_KEYS)
            media = self.read_media(prompt.get("multi_modal_data"), prompt.get("mm_processor_kwargs"))
            text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
            if isinstance(text, str) and ids is None:  # An empty prompt stays empty, without a BOS token.
                return text, self.encode_text(text, media, add_special_tokens=True) if text else [], media
            if ids is not None and hasattr(ids, "tolist"):  # an array or a tensor
                ids = ids.tolist()
            if isinstance(text, str | None) and isinstance(ids, list | tuple | range):
                return text, ids, media
        raise LowbitError("A prompt must be text, a list of token ids, {'prompt': text} or {'prompt_token_ids': ids}.")

    def _read_turn(self, prompt: Prompt, token_ids: list[int]) -> AssistantTurn:
        turn = prompt.get("assistant_turn") if isinstance(prompt, Mapping) else None
        if turn is None:
            return self.tokenizer.infer_turn(token_ids) if self.tokenizer else AssistantTurn()
        if not isinstance(turn, AssistantTurn):
            raise LowbitError("assistant_turn must be the value that chat_prompt returned. Leave it out.")
        return turn._replace(end_token_ids=tuple(token for token in turn.end_token_ids if token < self.vocab_size))

    def _compile_grammar(self, params: SamplingParams, cache_salt: bytes) -> GrammarSpec | None:
        """Return the spec of `params.structured_outputs`, which `grammars` then holds compiled."""
        if not isinstance(params.structured_outputs, StructuredOutputsParams):
            return None
        if self.grammars is None:
            raise make_missing_tokenizer_error(self.directory)
        spec = GrammarSpec(params.structured_outputs, params.grammar_after, cache_salt)
        get_quota().run_work("grammar", 0, partial(self.grammars.get_grammar, spec))
        return spec

    def _check_length(self, length: int, params: SamplingParams) -> None:
        if length == 0:
            raise LowbitError(f"The prompt is empty: it has 0 tokens, and the context holds {self.context_length}.")
        min_new_tokens = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        if length + min_new_tokens > self.context_length:
            completion = f" and the completion needs at least {min_new_tokens}" if min_new_tokens else ""
            raise LowbitError(
                f"The prompt has {length} tokens{completion}, but the context holds {self.context_length}. "
                "Shorten the prompt, or raise max_model_len."
            )

    def _check_params(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self._check_token_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if 0 <= self.max_logprobs < (self.vocab_size if count < 0 else count):
                raise LowbitError(
                    f"{name} is {count}, and the limit is {self.max_logprobs}. Request fewer, or raise max_logprobs."
                )
        if params.stop:
            self.require_tokenizer()

    def _check_token_ids(self, name: str, ids: Collection[Any]) -> list[int]:
        for id_type in set(map(type, ids)):
            if id_type is bool or not issubclass(id_type, Integral):
                raise LowbitError(f"{name} contains a {id_type.__name__}. Token ids must be a flat list of integers.")
        tokens = list(map(int, ids))
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab_size:
                raise LowbitError(
                    f"{name} contains the token id {token}, but the model's vocabulary has {self.vocab_size} tokens. "
                    f"Use ids from 0 to {self.vocab_size - 1}, from the model's tokenizer."
                )
        return tokens

    def _encode_bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        quota = get_quota()
        sequences: list[tuple[int, ...]] = []
        for word in words:
            for token_ids in quota.run_work("text", 0, partial(self.require_tokenizer().encode_word_variants, word)):
                quota.charge_bytes(len(token_ids) * _BYTES_PER_TOKEN)
                sequences.append(tuple(self._check_token_ids("bad_words", token_ids)))
        return tuple(sequences)


def _count_grammar_characters(params: SamplingParams) -> int:
    """Return the approximate length of `structured_outputs` as text."""
    if not isinstance(params.structured_outputs, StructuredOutputsParams):
        return 0
    from lowbit.text.grammar import MAX_GRAMMAR_CHARACTERS

    try:
        character_count = len(str(params.structured_outputs.form[1]))
    except (RecursionError, ValueError):  # too deep, or an integer with too many digits
        return 0
    return min(character_count, MAX_GRAMMAR_CHARACTERS)


def _derive_cache_salt(cache_namespace: bytes, prompt: Prompt) -> bytes:
    """Combine the namespace with the prompt's `cache_salt`, so that no salt reaches another namespace's cache."""
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_CACHE_SALT_CHARACTERS):
        raise LowbitError(f"cache_salt must be a string of 1 to {MAX_CACHE_SALT_CHARACTERS} characters.")
    salt_bytes = (salt or "").encode(errors="surrogatepass")
    return hashlib.sha256(hashlib.sha256(cache_namespace).digest() + salt_bytes).digest()
