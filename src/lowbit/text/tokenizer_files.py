"""Tokenizer files, read so that text gets the token ids that the model was trained on."""

import io
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, processors

from lowbit.core.config import Config
from lowbit.core.errors import LowbitError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_CLASS_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": _LLAMA_TOKENS,
}


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise LowbitError(f"Cannot read {path}: {error.strerror}. Check the path, or download it again.") from error
    if content.startswith(b"version https://git-lfs"):
        raise LowbitError(f"{path} is a Git LFS pointer, not the file itself. Run 'git lfs pull' in its directory.")
    return content


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise LowbitError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from error


def read_pipeline(directory: Path, settings: Config) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Return the pipeline of tokenizer.json or else tokenizer.model, and the special tokens by name (`bos_token`, ...).

    The other files add tokens. They never change how tokenizer.json normalizes and splits text.
    """
    has_json = (directory / "tokenizer.json").exists()
    pipeline = (
        _read_json(directory / "tokenizer.json") if has_json else _read_model(directory / "tokenizer.model", settings)
    )
    pipeline.encode_special_tokens = settings.get("split_special_tokens", bool, False)
    class_name = settings.get("tokenizer_class", str, "").removesuffix("Fast")
    class_tokens = _CLASS_TOKENS.get(class_name, {} if has_json else _LLAMA_TOKENS)
    defaults = {name: token for name, token in class_tokens.items() if pipeline.token_to_id(token) is not None}
    try:
        named = _add_tokens(pipeline, directory, settings, defaults)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LowbitError(
            f"The special or added tokens in {settings.origin} or the files beside it are malformed ({error!r}). "
            "Fix them, or download the model again."
        ) from error
    # tokenizer.model has no post-processor, and the models that use it were trained with a BOS token.
    if settings.get("add_bos_token", bool, not has_json) and named.get("bos_token"):
        _add_bos_token(pipeline, named["bos_token"])
    return pipeline, named


def _read_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        pipeline: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise LowbitError(f"{path} is not a valid tokenizer: {error}. Download it again.") from error
    pipeline.no_truncation()
    pipeline.no_padding()
    return pipeline


def _read_model(path: Path, settings: Config) -> tokenizers.Tokenizer:
    from lowbit.text.sentencepiece_model import convert_sentencepiece_model  # other models never import protobuf

    return convert_sentencepiece_model(path, read_bytes(path), settings)


def _add_bos_token(pipeline: tokenizers.Tokenizer, token: str) -> None:
    """Prepend `token`. DeepSeek sets its BOS token only in tokenizer_config.json, which transformers 5 ignores."""
    if not pipeline.encode("").ids:
        start = {"id": "start", "ids": [pipeline.token_to_id(token)], "tokens": [token]}
        pipeline.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])


def _add_tokens(
    pipeline: tokenizers.Tokenizer, directory: Path, settings: Config, defaults: dict[str, str]
) -> dict[str, str]:
    values = {**defaults, **settings.values}
    saved = pipeline.get_added_tokens_decoder()
    tokens_by_id: dict[int, Any] = {
        int(token_id): token for token_id, token in values.get("added_tokens_decoder", {}).items()
    }
    if "added_tokens_decoder" not in values:  # the older layout
        values |= Config.read_if_present(directory / "special_tokens_map.json").values
        legacy_tokens = Config.read_if_present(directory / "added_tokens.json").values
        tokens_by_id = {
            token_id: {"content": content} for content, token_id in legacy_tokens.items() if token_id not in saved
        }

    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
    named = {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str | dict)}
    if isinstance(extra, dict):
        named |= extra
        extra = []
    specials = [_make_added_token(token, special=True) for token in (*named.values(), *extra)]
    special_texts = {token.content for token in specials}

    listed = {
        token_id: _make_added_token(token, special=token["content"] in special_texts)
        for token_id, token in sorted(tokens_by_id.items())
    }
    known = {token.content for token in (*saved.values(), *listed.values())}
    changed = [token for token_id, token in listed.items() if repr(token) != repr(saved.get(token_id))]
    if missing := changed + [token for token in specials if token.content not in known]:
        pipeline.add_tokens(missing)
    return {name: token.content for name, token in zip(named, specials, strict=False)}


def _make_added_token(token: str | dict[str, Any], *, special: bool) -> AddedToken:
    fields: dict[str, Any] = {"content": token} if isinstance(token, str) else token
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if flag in fields}
    return AddedToken(fields["content"], **(flags | {"special": special or flags.get("special", False)}))


def read_templates(directory: Path, settings: Config) -> dict[str, str]:
    """Return the directory's chat templates by name. A single template is named "default"."""
    paths = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    if (directory / "chat_template.jinja").exists():
        paths["default"] = directory / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    tokenizer_templates = _read_config_templates(settings)
    processor_templates = _read_config_templates(Config.read_if_present(directory / "chat_template.json"))
    if not (tokenizer_templates and processor_templates):
        return tokenizer_templates or processor_templates
    if "vision_config" not in Config.read_if_present(directory / "config.json"):
        return tokenizer_templates
    # A vision model's tokenizer may have its language model's template, which supports tools but not images.
    supports_tools = "tools" in tokenizer_templates.get("default", "") and "tools" not in processor_templates.get(
        "default", ""
    )
    return (
        ({"tool_use": tokenizer_templates["default"]} if supports_tools else {})
        | tokenizer_templates
        | processor_templates
    )


def _read_config_templates(config: Config) -> dict[str, str]:
    templates = config.values.get("chat_template") or {}
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates}
    if not isinstance(templates, dict) or not all(isinstance(source, str) for source in templates.values()):
        raise config.error("chat_template", "must be text, or a list of objects with a name and a template")
    return templates
