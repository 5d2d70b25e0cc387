"""The sampling parameters and stop conditions of a request, under vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Any, Self

from lowbit.core.errors import LowbitError
from lowbit.core.validation import (
    BOOLEAN,
    Constraint,
    Flag,
    get_declarations,
    make_value_error,
    refuse_keywords,
    require_instance,
    require_integer,
    require_list,
    require_mapping,
    require_number,
    require_string,
    validate_fields,
)

MAX_SAMPLES = 4096
MAX_PHRASES = 1024
"""The limit on the entries of `stop`, and on those of `bad_words`."""
MAX_PHRASE_LENGTH = 4096
MAX_BIAS = 100.0
TRANSFORMERS_FIELDS = ("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "no_repeat_ngram_size", "min_length")
"""Fields of `SamplingParams` that generation_config.json and Python callers can set, but HTTP requests cannot."""

_OUTPUT_FORMATS = ("json", "regex", "choice", "grammar", "json_object")


def _convert_to_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _parse_token_id(key: Any) -> Any:
    """Convert a decimal string, since the keys of a JSON object are strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _clamp_bias(bias: Any) -> Any:
    """Clamp a number to `MAX_BIAS`. NaN stays NaN."""
    is_number = isinstance(bias, Real)
    return float(min(max(bias, -MAX_BIAS), MAX_BIAS)) if is_number else bias


_STRING = require_instance(str, "a string")
_TOKEN_ID = require_integer(0)
_TOKEN_IDS = require_list(_TOKEN_ID).with_converter(_convert_to_list)
_PHRASE = require_string(MAX_PHRASE_LENGTH)
_PHRASES = require_list(_PHRASE, max_length=MAX_PHRASES).with_converter(_convert_to_list)
_PENALTY = require_number(-2, 2)
_NUM_LOGPROBS = require_integer(-1).with_converter(lambda value: int(value) if isinstance(value, bool) else value)
_LOGIT_BIAS = require_mapping(
    _TOKEN_ID.with_converter(_parse_token_id),
    require_number(-MAX_BIAS, MAX_BIAS).with_converter(_clamp_bias),
    "a mapping from token ids to numbers",
)
_TOKEN_SEQUENCE = require_list(_TOKEN_ID, min_length=1)
_BIASED_SEQUENCE = Constraint(
    "a pair of a non-empty list of token ids and a number",
    list[Any],
    {"type": "tuple", "items_schema": [_TOKEN_SEQUENCE.schema, {"type": "float", "strict": True, "le": 1e30}]},
)


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The format that the output must have. Exactly one of the first five fields is set."""

    json: Annotated[str | Mapping[str, Any] | None, require_instance(str | Mapping, "a JSON schema")] = None
    """A JSON schema, parsed or serialized."""
    regex: Annotated[str | None, _STRING] = None
    choice: Annotated[Sequence[str] | None, require_list(_STRING, min_length=1)] = None
    grammar: Annotated[str | None, _STRING] = None
    """A Lark or GBNF grammar."""
    json_object: Annotated[bool | None, BOOLEAN] = None
    disable_any_whitespace: Annotated[bool, BOOLEAN] = False
    """Generate JSON on one line, with one space after each comma and colon."""

    def __new__(cls, **keywords: Any) -> Self:
        refuse_keywords("structured_outputs", keywords, get_declarations(StructuredOutputsParams))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate_fields(self, "structured_outputs.")
        if self.json_object is False:
            self.json_object = None
        names = [name for name in _OUTPUT_FORMATS if getattr(self, name) is not None]
        if len(names) != 1:
            raise make_value_error("structured_outputs", f"given exactly one of {', '.join(_OUTPUT_FORMATS)}", names)

    @property
    def form(self) -> tuple[str, Any]:
        """The name and the value of the format field that is set."""
        name = next(name for name in _OUTPUT_FORMATS if getattr(self, name) is not None)
        return name, getattr(self, name)


_STRUCTURED_OUTPUTS = require_instance(
    StructuredOutputsParams | Mapping, "StructuredOutputsParams or a mapping of its fields", dict[str, Any]
)


@dataclass(kw_only=True)
class SamplingParams:
    """Validated on construction, which also normalizes vLLM's other forms: a string for `stop`, None for a list."""

    n: Annotated[int, require_integer(1, MAX_SAMPLES)] = 1
    temperature: Annotated[float, require_number(0), Flag("0 is greedy decoding", "T")] = 1.0
    top_p: Annotated[
        float, require_number(0, 1, exclude_minimum=True), Flag("keep the most probable tokens that add up to P", "P")
    ] = 1.0
    top_k: Annotated[int, require_integer(-1), Flag("keep the K most probable tokens; 0 or -1 keeps all", "K")] = 0
    min_p: Annotated[float, require_number(0, 1), Flag("keep tokens with P times the top probability", "P")] = 0.0
    max_tokens: Annotated[int | None, require_integer(0), Flag("the limit on generated tokens (default: none)")] = 16
    """None runs to an end token or the end of the context. 0 only prefills, for `prompt_logprobs`."""
    min_tokens: Annotated[int, require_integer(0)] = 0
    seed: Annotated[int | None, require_integer(-(2**63), 2**64 - 1)] = None
    stop: Annotated[Sequence[str], _PHRASES, Flag("stop before this string; may be repeated", "TEXT")] = ()
    stop_token_ids: Annotated[Sequence[int], _TOKEN_IDS] = ()
    ignore_eos: Annotated[bool, BOOLEAN, Flag("continue past end tokens")] = False
    presence_penalty: Annotated[float, _PENALTY, Flag("subtracted from the logit of each generated token", "X")] = 0.0
    frequency_penalty: Annotated[float, _PENALTY, Flag("the same, once for each occurrence", "X")] = 0.0
    repetition_penalty: Annotated[float, require_number(1e-6, 1e6), Flag("above 1 penalizes repeats", "X")] = 1.0
    logprobs: Annotated[int | None, _NUM_LOGPROBS] = None
    """The number of most probable tokens to report with the sampled one. -1 reports all."""
    prompt_logprobs: Annotated[int | None, _NUM_LOGPROBS] = None
    detokenize: Annotated[bool, BOOLEAN] = True
    skip_special_tokens: Annotated[bool, BOOLEAN] = True
    include_stop_str_in_output: Annotated[bool, BOOLEAN] = False
    logit_bias: Annotated[Mapping[int, float] | None, _LOGIT_BIAS] = None
    allowed_token_ids: Annotated[Sequence[int] | None, require_list(_TOKEN_ID, min_length=1)] = None
    bad_words: Annotated[Sequence[str], _PHRASES] = ()
    bad_words_ids: Annotated[Sequence[Sequence[int]], require_list(_TOKEN_SEQUENCE)] = ()
    """This field and the next four have transformers' names and definitions."""
    begin_suppress_tokens: Annotated[Sequence[int], _TOKEN_IDS] = ()
    sequence_bias: Annotated[Sequence[tuple[Sequence[int], float]], require_list(_BIASED_SEQUENCE)] = ()
    no_repeat_ngram_size: Annotated[int, require_integer(0)] = 0
    min_length: Annotated[int, require_integer(0)] = 0
    structured_outputs: Annotated[StructuredOutputsParams | Mapping[str, Any] | None, _STRUCTURED_OUTPUTS] = None
    grammar_after: Annotated[str | None, _PHRASE] = None
    """`structured_outputs` applies only after this text, such as the end of the reasoning, has been generated."""
    keep_special_tokens: Annotated[Sequence[str], _PHRASES] = ()
    """Special tokens that stay in the text despite `skip_special_tokens`."""

    def __new__(cls, **keywords: Any) -> Self:
        refuse_keywords("SamplingParams", keywords, get_declarations(SamplingParams))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate_fields(self)
        self.keep_special_tokens = tuple(self.keep_special_tokens)
        if self.seed == -1:
            self.seed = None
        if self.structured_outputs is not None:
            self.structured_outputs = copy_structured_outputs(self.structured_outputs)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise make_value_error("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise make_value_error("max_tokens", "at least 1 unless prompt_logprobs is set", 0)
        if self.stop and not self.detokenize:
            raise LowbitError("stop strings are matched in text, so they need detokenize=True. Or use stop_token_ids.")

    def clone(self) -> Self:
        """Return a validated copy that shares no list with this object."""
        return replace(self)

    def with_overrides(self, **overrides: Any) -> Self:
        """Return these defaults with a request's values. A default that conflicts with one of them is relaxed."""
        max_tokens = overrides.get("max_tokens")
        if isinstance(max_tokens, int) and 0 <= max_tokens < self.min_tokens:
            overrides.setdefault("min_tokens", max_tokens)
        if self.logit_bias and isinstance(overrides.get("logit_bias"), Mapping):
            overrides["logit_bias"] = {**self.logit_bias, **overrides["logit_bias"]}
        return replace(self, **overrides)


def copy_structured_outputs(source: StructuredOutputsParams | Mapping[str, Any]) -> StructuredOutputsParams:
    values = vars(source) if isinstance(source, StructuredOutputsParams) else source
    if not all(isinstance(name, str) for name in values):
        raise make_value_error("structured_outputs", _STRUCTURED_OUTPUTS.description, source)
    return StructuredOutputsParams(**{name: value for name, value in values.items() if value is not None})
