"""The token ids that end generation."""

from pathlib import Path

from lowbit.core.config import Config
from lowbit.text.tokenizer import Tokenizer, is_tag

_DEFAULT_EOS_ID = 2  # transformers' config classes write it if the author sets no eos_token_id


def read_end_token_ids(model_directory: Path, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Return the EOS ids of the tokenizer, generation_config.json and config.json, without stale ones.

    An id of config.json that is not a special token is stale if generation_config.json lists only other ids, or if
    the tokenizer has an EOS token and the id is ordinary text or the default id.
    """
    model_config = Config.read_if_present(model_directory / "config.json")
    generation_config = Config.read_if_present(model_directory / "generation_config.json")
    model_ids = read_eos_ids(model_config) | read_eos_ids(model_config.section("text_config"))
    generation_ids = read_eos_ids(generation_config)
    if tokenizer is None:
        return generation_ids or model_ids
    special_ids = tokenizer.pieces.special_ids
    end_ids = generation_ids | (model_ids & special_ids) if generation_ids else model_ids
    if tokenizer.eos_token_id is None:
        return end_ids
    is_inherited = not generation_ids or generation_config.values.get("_from_model_config") is True
    if is_inherited:
        end_ids -= {token_id for token_id in end_ids - special_ids if _is_stale(token_id, tokenizer)}
    return end_ids | {tokenizer.eos_token_id}


def _is_stale(token_id: int, tokenizer: Tokenizer) -> bool:
    """Return whether `token_id`, which is not a special token, is the default id or ordinary text."""
    tag_ids = {added_id for content, added_id in tokenizer.pieces.added_ids.items() if is_tag(content)}
    is_defined = token_id < tokenizer.num_token_ids and token_id not in tokenizer.undefined_ids
    return token_id == _DEFAULT_EOS_ID or (is_defined and token_id not in tag_ids)


def read_eos_ids(config: Config) -> frozenset[int]:
    """Return the non-negative ids under `eos_token_id`."""
    if "eos_token_id" not in config:
        return frozenset()
    value = config.values["eos_token_id"]
    token_ids = value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in token_ids):
        raise config.error("eos_token_id", f"must be a token id or a list of them, not {value!r:.60}")
    return frozenset(token_id for token_id in token_ids if token_id >= 0)
