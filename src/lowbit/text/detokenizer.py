"""Incremental detokenization, in constant time for each token."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

from lowbit.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDetokenizer:
    """Decodes the tokens that follow a prompt, up to the first complete stop string.

    An incomplete character, and text that is a prefix of a stop string, is buffered. The special tokens in `keep` are
    decoded even with `skip_special_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        keep: Sequence[str] = (),
    ) -> None:
        self.matched_stop: str | None = None
        self._pieces = tokenizer.pieces
        self._skipped_ids = self._pieces.special_ids if skip_special_tokens else frozenset()
        if keep:
            self._skipped_ids -= {self._pieces.added_ids.get(text) for text in keep}
        self._stops = stop
        self._include_stop = include_stop
        self._has_text = any(token not in self._skipped_ids for token in prompt_ids)
        self._decoder = _Utf8Decoder("replace")
        self._buffered_text = ""

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Return the text that `token_id` makes final. If `may_stop` is false, a stop string is plain text."""
        if self.matched_stop is not None or token_id in self._skipped_ids:
            return ""
        piece = self._pieces[token_id]
        if not piece:
            return ""
        if not self._has_text:
            piece = self._pieces.get_initial_bytes(token_id)
            self._has_text = True
        text = self._decoder.decode(piece)
        return self._match_stop_strings(text, may_stop) if self._stops else text

    def flush(self) -> str:
        """Return the buffered text, after the last token."""
        if self.matched_stop is not None:
            return ""
        text = self._buffered_text + self._decoder.decode(b"", final=True)
        self._buffered_text = ""
        return text

    @cached_property
    def _sorted_stops(self) -> list[str]:
        """Built on first use, so that a queued request holds no copy."""
        return sorted(filter(None, self._stops))

    def _is_stop_prefix(self, text: str) -> bool:
        """Return whether a stop string starts with `text`. Such strings directly follow it in sorted order."""
        index = bisect_left(self._sorted_stops, text)
        return index < len(self._sorted_stops) and self._sorted_stops[index].startswith(text)

    def _match_stop_strings(self, new_text: str, may_stop: bool) -> str:
        text = self._buffered_text + new_text
        if may_stop:
            starts = (
                (text.find(stop, max(0, len(self._buffered_text) - len(stop) + 1)), stop) for stop in self._sorted_stops
            )
            matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
            if matches:
                end, start, self.matched_stop = min(matches)
                return text[: end if self._include_stop else start]
        final_length = 0
        while final_length < len(text) and not self._is_stop_prefix(text[final_length:]):
            final_length += 1
        self._buffered_text = text[final_length:]
        return text[:final_length]
