"""Tokenizing a long text in overlapping windows, since a tokenizer needs some 200 bytes for each byte of input."""

from collections.abc import Callable, Iterator

WINDOW_CHARACTERS = 1 << 16
OVERLAP_CHARACTERS = 1 << 11

_MAX_PHASES = 256  # more than the characters of the longest token

Encode = Callable[[str, bool], list[int]]
"""From a text and `add_special_tokens` to token ids."""


def iter_token_ids(encode: Encode, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
    """Yield consecutive runs of `encode(text, add_special_tokens)`."""
    if len(text) <= WINDOW_CHARACTERS:
        yield encode(text, add_special_tokens)
        return
    prefix, suffix = _find_special_tokens(encode, text[:OVERLAP_CHARACTERS]) if add_special_tokens else ([], [])
    yield prefix
    start = 0
    stop = WINDOW_CHARACTERS
    yielded_count = 0
    token_ids = encode(text[:stop], False)
    while stop < len(text):
        if overlap := _find_overlap(encode, text, stop, token_ids):
            next_start, overlap_ids = overlap
            next_ids = encode(text[next_start : next_start + WINDOW_CHARACTERS], False)
            # Both windows must agree on the middle half of the overlap, which is far from the edge of either.
            agreed_count = len(overlap_ids) * 3 // 4
            if next_ids[:agreed_count] == overlap_ids[:agreed_count]:
                middle = len(overlap_ids) // 2
                yield token_ids[yielded_count : len(token_ids) - len(overlap_ids) + middle]
                start = next_start
                stop = next_start + WINDOW_CHARACTERS
                yielded_count = middle
                token_ids = next_ids
                continue
        stop += stop - start
        token_ids = encode(text[start:stop], False)
    yield token_ids[yielded_count:] + suffix


def _find_overlap(encode: Encode, text: str, stop: int, token_ids: list[int]) -> tuple[int, list[int]] | None:
    """Return a start shortly before `stop`, and the ids from it to `stop`, whose last 3/4 also end `token_ids`.

    Within a run of one character the tokens depend on where the run starts, so successive starts are tried.
    """
    for start in range(stop - OVERLAP_CHARACTERS, stop - OVERLAP_CHARACTERS - _MAX_PHASES, -1):
        overlap_ids = encode(text[start:stop], False)
        tail = overlap_ids[len(overlap_ids) // 4 :]
        if len(overlap_ids) >= 8 and token_ids[-len(tail) :] == tail:
            return start, overlap_ids
    return None


def _find_special_tokens(encode: Encode, text: str) -> tuple[list[int], list[int]]:
    """Return the ids that `add_special_tokens` puts before and after those of `text`."""
    inner, outer = encode(text, False), encode(text, True)
    starts = range(len(outer) - len(inner), -1, -1)
    start = next(start for start in starts if outer[start : start + len(inner)] == inner)
    return outer[:start], outer[start + len(inner) :]
