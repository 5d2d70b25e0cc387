"""The bytes that each token decodes to."""

import json
import re

import tokenizers

from lowbit.core.errors import LowbitError

_BYTE_TOKEN = re.compile(r"<0x([89A-Fa-f][0-9A-Fa-f])>")  # a fallback byte that is not a character by itself
_ID_LIMIT = 2**32


def _build_byte_alphabet() -> dict[str, int]:
    """Return the byte of each character of a byte-level vocabulary. Unprintable bytes are U+0100 and up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(unprintable)}


_BYTE_BY_CHARACTER = _build_byte_alphabet()


class Pieces(dict[int, bytes]):
    """Maps a token id to its bytes in the middle of a text, computed on first use. An undefined id has no bytes."""

    def __init__(self, pipeline: tokenizers.Tokenizer) -> None:
        self._pipeline = pipeline
        self._decoder = pipeline.decoder
        self._added_tokens = pipeline.get_added_tokens_decoder()
        state = json.loads(self._decoder.__getstate__()) if self._decoder else {"type": None}
        self._decoder_types = {step["type"] for step in state.get("decoders", [state])}
        if unknown := self._decoder_types & {"BPEDecoder", "CTC"}:
            raise LowbitError(
                f"tokenizer.json has a {unknown.pop()} decoder, which is not supported. "
                "Use a model with a byte-level or SentencePiece tokenizer."
            )
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in self._added_tokens.items()}
        self.special_ids = frozenset(token_id for token_id, token in self._added_tokens.items() if token.special)

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = piece = self._decode_token(token_id, context=["a"])
        return piece

    def get_initial_bytes(self, token_id: int) -> bytes:
        """Return the token's bytes at the start of a text, where SentencePiece drops a leading space."""
        return self._decode_token(token_id, context=[])

    def _decode_token(self, token_id: int, context: list[str]) -> bytes:
        token: str | None = self._pipeline.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None
        if token is None:
            return b""
        if "ByteLevel" in self._decoder_types:
            if token_id in self._added_tokens or not _BYTE_BY_CHARACTER.keys() >= set(token):
                return token.encode()
            return bytes(_BYTE_BY_CHARACTER[character] for character in token)
        if "ByteFallback" in self._decoder_types and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        text: str = self._decoder.decode([*context, token]) if self._decoder else " ".join([*context, token])
        return text[len(context) :].encode()
