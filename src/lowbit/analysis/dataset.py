"""A data file as sequences of tokens, for calibration and evaluation."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.analysis.records import Record, read_records, split_text
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.core.multimodal import MultimodalItem
from lowbit.text.tokenizer import Tokenizer

_TEXT_TYPES = ("text", "input_text")


@dataclass(frozen=True, eq=False)
class Sample:
    tokens: Array
    """int32 [T]"""
    mm_items: tuple[MultimodalItem, ...] = ()
    """The items whose placeholders are in `tokens`, in order."""


type MultimodalEncoder = Callable[[list[Any], list[Any] | None], Sample]
"""Takes the messages and the tools of a conversation that has images."""


def read_windows(path: Path, tokenizer: Tokenizer, count: int, length: int, text_column: str | None = None) -> Array:
    """Return the file's first windows of text, int32 [at most `count`, `length`]."""
    with closing(read_records(path, text_column)) as records:
        windows = [sample.tokens for sample in islice(pack_records(records, tokenizer, length), count)]
    return np.array(windows, np.int32).reshape(-1, length)


def pack_records(
    records: Iterable[Record], tokenizer: Tokenizer, length: int, encode_multimodal: MultimodalEncoder | None = None
) -> Generator[Sample, None, None]:
    """Concatenate `records` into windows of `length` tokens, each with a BOS token if the tokenizer adds one.

    A conversation with images is a separate sample, of any length.
    """
    prefix = [token for token in tokenizer.encode("") if token == tokenizer.bos_token_id][: length - 1]
    capacity = length - len(prefix)
    eos_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pending: list[int] = []
    for location, content, is_continuation, tools in records:
        try:
            if isinstance(content, str):
                text = content
                separator = [] if is_continuation else eos_ids
            elif not _has_media(content):
                text = tokenizer.apply_chat_template(content, tools=tools, tokenize=False)
                separator = []
            elif encode_multimodal is None:
                raise LowbitError("It has an image, and only text can be used here. Remove the image.")
            else:
                yield encode_multimodal(content, tools)
                continue
            for chunk in split_text(text):
                tokens = tokenizer.encode(chunk, add_special_tokens=False)
                if pending and tokens:
                    pending += separator
                separator = []
                repeats_prefix = not pending and tokens[: len(prefix)] == prefix
                pending += tokens[len(prefix) :] if repeats_prefix else tokens
                num_packed = len(pending) - len(pending) % capacity
                for start in range(0, num_packed, capacity):
                    yield Sample(np.array(prefix + pending[start : start + capacity], np.int32))
                del pending[:num_packed]
        except LowbitError as error:
            raise LowbitError(f"{location}: {error}") from error


def _has_media(messages: list[Any]) -> bool:
    contents = (message.get("content") for message in messages)
    items = (item for content in contents if isinstance(content, list) for item in content)
    return any(isinstance(item, dict) and item.get("type", "text") not in _TEXT_TYPES for item in items)
