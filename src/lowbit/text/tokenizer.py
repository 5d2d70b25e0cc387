"""Conversion between text or conversations and token ids."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.text.template import ChatTemplate, Message
from lowbit.text.token_bytes import Pieces
from lowbit.text.tokenizer_files import read_pipeline, read_templates

_UNSUPPORTED_FILES = ("vocab.json", "tekken.json")
_MAX_TOKEN_IDS = 1 << 24  # the limit on a model's vocab_size
_WORD_CONTEXTS = ("", "\n", '"')  # text after which a word has no leading space


class AssistantTurn(NamedTuple):
    """How a prompt's chat template delimits the generated text. The default is a plain completion."""

    end_token_ids: tuple[int, ...] = ()
    """They end generation, in addition to the model's EOS ids."""
    starts_message: bool = False
    """The generated text is decoded without the prompt, so its first word has no word-boundary space."""


class Tokenizer:
    """A model directory's tokenizer and chat templates. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        settings = Config.read_if_present(directory / "tokenizer_config.json")
        self._pipeline, self._special_tokens = read_pipeline(directory, settings)
        self._templates = {
            name: ChatTemplate(source, self._special_tokens)
            for name, source in read_templates(directory, settings).items()
        }
        self.pieces = Pieces(self._pipeline)
        self.bos_token_id = self._get_special_token_id("bos_token")
        self.eos_token_id = self._get_special_token_id("eos_token")

    @classmethod
    def load(cls, directory: Path) -> Tokenizer | None:
        """Return None if there is no usable tokenizer. `make_missing_tokenizer_error` then reports the cause."""
        if (directory / "tokenizer.json").exists():
            return cls(directory)
        try:
            return cls(directory) if (directory / "tokenizer.model").exists() else None
        except LowbitError:  # other formats, such as tiktoken's, use the same file name
            return None

    def _get_special_token_id(self, name: str) -> int | None:
        token = self._special_tokens.get(name)
        token_id: int | None = self._pipeline.token_to_id(token) if token else None
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LowbitError(
                f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, at character {error.start}. "
                "Send valid Unicode."
            ) from error
        # Unlike `encode`, this releases the GIL and skips the offsets.
        ids: list[int] = self._pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """As `encode`, but add no BOS token to text that already starts with it, such as a rendered chat template."""
        token_ids = self.encode(text, add_special_tokens)
        if add_special_tokens and token_ids[:2] == [self.bos_token_id] * 2 and self.encode("")[:1] == token_ids[:1]:
            del token_ids[0]
        return token_ids

    def encode_word_variants(self, word: str) -> set[tuple[int, ...]]:
        """Return the token ids of `word` with and without a leading space."""
        word = word.lstrip() or word
        variants = {tuple(self.encode(text, add_special_tokens=False)) for text in (word, f" {word}")}
        # SentencePiece prepends a space to any text, so the ids without one occur only after other text.
        for context in _WORD_CONTEXTS:
            token_ids = self.encode(context + word, add_special_tokens=False)
            if suffix := self._find_suffix(token_ids, word.encode()):
                variants.add(suffix)
        return variants - {()}

    def _find_suffix(self, token_ids: Sequence[int], expected: bytes) -> tuple[int, ...]:
        """Return the last tokens of `token_ids` if they decode to exactly `expected`, or else no tokens."""
        start = len(token_ids)
        byte_count = 0
        while start and byte_count < len(expected):
            start -= 1
            byte_count += len(self.pieces[token_ids[start]])
        suffix = tuple(token_ids[start:])
        return suffix if b"".join(map(self.token_bytes, suffix)) == expected else ()

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped_ids = self.pieces.special_ids if skip_special_tokens else ()
        visible_ids = [token for token in ids if token not in skipped_ids and self.pieces[token]]
        pieces = [
            self.pieces[token] if index else self.pieces.get_initial_bytes(token)
            for index, token in enumerate(visible_ids)
        ]
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that the token adds to a text, which may be part of a character."""
        return self.pieces[token_id]

    def serialize(self) -> tuple[str, int]:
        """Return the tokenizer as the text of a tokenizer.json, and `num_token_ids`."""
        return self._pipeline.to_str(), self.num_token_ids

    @property
    def num_token_ids(self) -> int:
        """The largest token id plus 1. A model's vocab_size is often padded beyond it."""
        return self._id_range[0]

    @property
    def undefined_ids(self) -> frozenset[int]:
        """The ids below `num_token_ids` that have no token."""
        return self._id_range[1]

    @cached_property
    def _id_range(self) -> tuple[int, frozenset[int]]:
        token_ids = set(self._pipeline.get_vocab().values())
        num_ids = min(max(token_ids, default=-1) + 1, _MAX_TOKEN_IDS)
        return num_ids, frozenset(filterfalse(token_ids.__contains__, range(num_ids)))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    @property
    def template_source(self) -> str:
        """The text of all its chat templates."""
        return "\n".join(template.source for template in self._templates.values())

    def with_template(self, source: str) -> Tokenizer:
        """Return a copy with another chat template. `source` is Jinja, or the name of one of the model's templates."""
        template = self._templates.get(source) or ChatTemplate(source, self._special_tokens)
        _ = template.compiled  # report a syntax error now, not at the first request
        tokenizer = copy.copy(self)
        tokenizer._templates = {"default": template}
        return tokenizer

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        **template_kwargs: Any,
    ) -> Any:
        """Render the conversation. Return its token ids, or its text if `tokenize` is false."""
        if add_generation_prompt and continue_final_message:
            raise LowbitError("continue_final_message cannot go with add_generation_prompt. Set one of them to false.")
        template = self._select_template(chat_template, has_tools=tools is not None)
        variables = {**template_kwargs, "tools": tools, "add_generation_prompt": add_generation_prompt}
        text = template.render(messages, variables, leave_open=continue_final_message)
        # The template writes any BOS token itself.
        return self.encode(text, add_special_tokens=False) if tokenize else text

    def describe_turn(self, chat_template: str | None, *, has_tools: bool, is_continuation: bool) -> AssistantTurn:
        """Describe the turn that follows `apply_chat_template`. `is_continuation` is its `continue_final_message`."""
        template = self._select_template(chat_template, has_tools=has_tools)
        return AssistantTurn(self._find_turn_end_ids(template), starts_message=not is_continuation)

    def infer_turn(self, prompt_token_ids: Sequence[int]) -> AssistantTurn:
        """Describe a completion. If its prompt has the end-of-turn token, the caller has rendered a conversation."""
        return AssistantTurn(tuple(token_id for token_id in self._default_turn_end_ids if token_id in prompt_token_ids))

    @cached_property
    def _default_turn_end_ids(self) -> tuple[int, ...]:
        template = self._templates.get("default")
        return self._find_turn_end_ids(template) if template else ()

    def _find_turn_end_ids(self, template: ChatTemplate) -> tuple[int, ...]:
        """Return the first special token after an assistant message or, if there is none, the first added token.

        A token that also closes the reasoning or precedes a tool call does not end the turn.
        """
        for suffix in template.assistant_suffixes:
            matches = [
                (token_id not in self.pieces.special_ids, suffix.index(content), -len(content), token_id)
                for content, token_id in self.pieces.added_ids.items()
                if content in suffix
                and content not in template.assistant_separators
                and (token_id in self.pieces.special_ids or is_tag(content))
            ]
            if matches:
                return (min(matches)[-1],)
        return ()

    def _select_template(self, chat_template: str | None, *, has_tools: bool) -> ChatTemplate:
        templates = (self if chat_template is None else self.with_template(chat_template))._templates
        template = templates.get("tool_use" if has_tools and "tool_use" in templates else "default")
        if template is None:
            problem = f"no default among its chat templates {sorted(templates)}" if templates else "no chat template"
            raise LowbitError(f"This model has {problem}. Give one with --chat-template, or use plain completion.")
        return template


def is_tag(content: str) -> bool:
    """Whether an added token is markup. Some vocabularies also add words and runs of whitespace."""
    return content.startswith("<") and content.endswith(">")


def make_missing_tokenizer_error(directory: Path) -> LowbitError:
    """Return the error for using text with a directory for which `Tokenizer.load` returned None."""
    if (directory / "tokenizer.model").exists():
        try:
            Tokenizer(directory)
        except LowbitError as error:
            return error
    for name in _UNSUPPORTED_FILES:
        if (directory / name).exists():
            return LowbitError(
                f"{directory} has {name} but no tokenizer.json. Write one with transformers, by "
                "`AutoTokenizer.from_pretrained(path).save_pretrained(path)`, or name another with --tokenizer."
            )
    return LowbitError(
        f"{directory} has no tokenizer.json or tokenizer.model. Name a directory that has one with --tokenizer, "
        "or send token ids."
    )
