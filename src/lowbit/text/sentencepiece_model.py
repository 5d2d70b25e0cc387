"""Conversion of a SentencePiece `tokenizer.model` to a `tokenizers` pipeline that produces the same token ids."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError

_SCHEMA: Any = sentencepiece_model_pb2
_PIECE = _SCHEMA.ModelProto.SentencePiece
_SPACE_MARKER = "▁"


def convert_sentencepiece_model(path: Path, content: bytes, settings: Config) -> tokenizers.Tokenizer:
    """Convert `content`, read from `path`. `settings` is tokenizer_config.json."""
    proto = _parse_proto(path, content)
    _rename_pieces(proto, settings)
    try:
        pipeline = tokenizers.Tokenizer(_build_model(proto))
        has_prefix = settings.get("add_prefix_space", bool, proto.normalizer_spec.add_dummy_prefix)
        _configure_splitting(pipeline, proto, has_prefix=has_prefix, legacy=settings.get("legacy", bool, False))
    except LowbitError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise LowbitError(f"{path} is not a valid SentencePiece model: {error}. Download it again.") from error
    steps = [decoders.Replace(_SPACE_MARKER, " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    control_pieces = [piece.piece for piece in proto.pieces if piece.type in (_PIECE.CONTROL, _PIECE.UNKNOWN)]
    pipeline.add_special_tokens([AddedToken(piece, normalized=False, special=True) for piece in control_pieces])
    return pipeline


def _parse_proto(path: Path, content: bytes) -> Any:
    hint = "Download it again, or name a directory that has tokenizer.json with --tokenizer."
    try:
        proto = _SCHEMA.ModelProto.FromString(content)
    except DecodeError as error:
        raise LowbitError(f"{path} is not a SentencePiece model. {hint}") from error
    # The specs follow the pieces, so a file that is truncated between two pieces parses, but has neither.
    if not (proto.pieces and proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
        raise LowbitError(f"{path} is truncated, or is not a SentencePiece model. {hint}")
    trainer = proto.trainer_spec
    unsupported = {
        "a model_type other than BPE or unigram": trainer.model_type not in (trainer.BPE, trainer.UNIGRAM),
        "treat_whitespace_as_suffix=true": trainer.treat_whitespace_as_suffix,
        "escape_whitespaces=false": not proto.normalizer_spec.escape_whitespaces,
    }
    for setting, is_used in unsupported.items():
        if is_used:
            raise LowbitError(
                f"{path} has {setting}, which is not supported. "
                "Name a directory that has tokenizer.json with --tokenizer."
            )
    return proto


def _rename_pieces(proto: Any, settings: Config) -> None:
    """Apply `added_tokens_decoder`, with which fine-tuned models assign their own tokens to reserved ids."""
    added_tokens = settings.section("added_tokens_decoder")
    for key in added_tokens.values:
        if key.isdecimal() and int(key) < len(proto.pieces):
            proto.pieces[int(key)].piece = added_tokens.section(key).get("content", str)


def _build_model(proto: Any) -> models.Model:
    trainer = proto.trainer_spec
    unknown_id = [piece.type for piece in proto.pieces].index(_PIECE.UNKNOWN)
    if trainer.model_type == trainer.UNIGRAM:
        scored_pieces = [(piece.piece, piece.score) for piece in proto.pieces]
        return models.Unigram(scored_pieces, unknown_id, byte_fallback=trainer.byte_fallback)
    # SentencePiece stores no merges: it joins the adjacent pair whose concatenation has the highest score.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _PIECE.NORMAL}
    merges = [
        (piece[:index], piece[index:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for index in range(1, len(piece))
        if piece[:index] in scores and piece[index:] in scores
    ]
    return models.BPE(
        {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[unknown_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=bool(_list_user_defined_pieces(proto)),  # no merge produces a user-defined piece
    )


def _configure_splitting(pipeline: tokenizers.Tokenizer, proto: Any, *, has_prefix: bool, legacy: bool) -> None:
    """Set the normalizer and the pre-tokenizer. With `legacy`, text after a special token also gets the prefix."""
    spec = proto.normalizer_spec
    normalizer_steps: list[normalizers.Normalizer] = []
    pre_tokenizer_steps: list[pre_tokenizers.PreTokenizer] = []
    if spec.precompiled_charsmap:
        normalizer_steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        normalizer_steps.append(normalizers.Replace(Regex(rf"\A +|(?<![ {_SPACE_MARKER}])[ {_SPACE_MARKER}]+\z"), ""))
        normalizer_steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    normalizer_steps.append(normalizers.Replace(" ", _SPACE_MARKER))
    if has_prefix and (legacy or spec.remove_extra_whitespaces):
        normalizer_steps.append(normalizers.Prepend(_SPACE_MARKER))
    elif has_prefix:
        # Metaspace omits its prefix if the text starts with it, and SentencePiece does not. No space is left at
        # this point, so the first step always prepends one, and the second converts it.
        pre_tokenizer_steps.append(pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False))
        pre_tokenizer_steps.append(pre_tokenizers.Metaspace(_SPACE_MARKER, prepend_scheme="never", split=False))
    if user_defined := _list_user_defined_pieces(proto):
        longest_first = sorted(user_defined, key=len, reverse=True)
        pre_tokenizer_steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
    pipeline.normalizer = normalizers.Sequence(normalizer_steps)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(pre_tokenizer_steps)


def _list_user_defined_pieces(proto: Any) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type == _PIECE.USER_DEFINED]
