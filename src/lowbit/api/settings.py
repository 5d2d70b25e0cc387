"""The keywords of `LLM`, which are also the command's model flags. docs/python.md describes each."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Self

from lowbit.api import vllm_options
from lowbit.core.errors import LowbitError
from lowbit.core.validation import (
    BOOLEAN,
    Flag,
    get_declarations,
    make_value_error,
    refuse_keywords,
    require_instance,
    require_integer,
    require_list,
    require_number,
    validate_fields,
    validate_integer,
)

if TYPE_CHECKING:
    from lowbit.graph.backend import Precision

PathLike = str | os.PathLike[str]

MAX_THREADS = 1024
MAX_RANKS = 1024

_VLLM_KEYWORDS = (
    *vllm_options.IGNORED_SWITCHES,
    *vllm_options.IGNORED_OPTIONS,
    *vllm_options.REFUSED_SWITCHES,
    *vllm_options.REFUSED_OPTIONS,
    "disable_log_stats",  # only the server logs statistics
)
_32_BIT_DTYPES = ("float32", "float")
_16_BIT_DTYPES = ("auto", "bfloat16", "float16", "half")
_8_BIT_DTYPES = ("int8", "fp8", "fp8_e4m3", "fp8_e5m2")
_SUFFIX_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


def _parse_size(value: Any) -> Any:
    """Convert a string with one of vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""
    match = isinstance(value, str) and re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?)([kKmMgG]?)", value.strip())
    return int(Decimal(match[1]) * _SUFFIX_MULTIPLIERS[match[2]]) if match else value


_STRING = require_instance(str, "a string")
_PATH = require_instance(str | os.PathLike, "a string or a path")
_MAPPING = require_instance(Mapping, "a mapping from names to values", dict[str, Any])
_DTYPE = _STRING.with_converter(lambda dtype: str(dtype).removeprefix("torch."))
_SIZE = replace(require_integer(1), input_type=str).with_converter(_parse_size)
_CONTEXT_LENGTH = _SIZE.make_optional().with_converter(lambda value: None if value in ("auto", -1, "-1") else value)
_RANK_COUNT = require_integer(1, MAX_RANKS)


@dataclass
class Settings:
    quantization: Annotated[
        str | None,
        _STRING,
        Flag("w4a16 or w8a16 quantizes a float checkpoint; awq, gptq, ... assert its format", "SCHEME", "-q"),
    ] = None
    dtype: Annotated[
        str, _DTYPE, Flag("float32 is the reference precision; auto, bfloat16 and float16 are the fast path", "TYPE")
    ] = "auto"
    max_model_len: Annotated[
        int | None, _CONTEXT_LENGTH, Flag("the context length, like 4096 or 32k (default: the model's, if it fits)")
    ] = None
    max_num_seqs: Annotated[int, _SIZE, Flag("the limit on concurrent sequences")] = 256
    max_num_batched_tokens: Annotated[int | None, _SIZE, Flag("the limit on tokens in one step")] = None
    kv_cache_memory_bytes: Annotated[
        int | None, _SIZE, Flag("the KV cache's size, like 4G (default: up to half of free memory)")
    ] = None
    gpu_memory_utilization: Annotated[
        float,
        require_number(0, 1, exclude_minimum=True),
        Flag("the limit on the use of an accelerator's memory (default: 0.9)", "FRACTION"),
    ] = 0.9
    kv_cache_dtype: Annotated[
        str, _STRING, Flag("auto is 16 bits; int8 (or fp8) halves the KV cache, and is less accurate", "TYPE")
    ] = "auto"
    enable_prefix_caching: Annotated[bool, BOOLEAN, Flag("reuse shared prefixes (default: on)")] = True
    enforce_eager: Annotated[bool, BOOLEAN, Flag("capture no CUDA graphs")] = False

    device: Annotated[str, _STRING, Flag("auto, cpu, cuda or npu", "NAME")] = "auto"
    backend: Annotated[str | None, _STRING, Flag("cpu, or torch for eager PyTorch", "NAME")] = None
    threads: Annotated[
        int | None, require_integer(1, MAX_THREADS), Flag("default: the physical cores that this process may use")
    ] = None
    tensor_parallel_size: Annotated[int, _RANK_COUNT, Flag("ranks that shard each layer", short_name="-tp")] = 1
    pipeline_parallel_size: Annotated[int, _RANK_COUNT, Flag("stages of consecutive layers", short_name="-pp")] = 1
    enable_expert_parallel: Annotated[bool, BOOLEAN, Flag("assign each expert to one tensor-parallel rank")] = False
    nnodes: Annotated[int, _RANK_COUNT, Flag("the number of machines; run the command on each")] = 1
    node_rank: Annotated[int, require_integer(0), Flag("this machine's index; 0 receives the requests")] = 0
    master_addr: Annotated[str | None, _STRING, Flag("the address of machine 0", "HOST")] = None
    master_port: Annotated[int, require_integer(1, 65535), Flag("the rendezvous port there (default: 29501)")] = 29501

    seed: Annotated[int | None, require_integer(-(2**63)), Flag("makes sampling reproducible")] = None
    max_logprobs: Annotated[int, require_integer(-1), Flag("the limit on a request's logprobs (default: 20)")] = 20
    tokenizer: Annotated[PathLike | None, _PATH, Flag("another directory or id for the tokenizer", "MODEL")] = None
    chat_template: Annotated[
        PathLike | None, _PATH, Flag("a Jinja file, or its source, that replaces the model's template", "FILE")
    ] = None
    generation_config: Annotated[
        PathLike, _PATH, Flag("sampling defaults: auto (the model's), vllm (none) or a directory", "SOURCE")
    ] = "auto"
    revision: Annotated[str | None, _STRING, Flag("a branch, tag or commit of a Hugging Face id", "REF")] = None
    download_dir: Annotated[
        PathLike | None, _PATH, Flag("where downloads are stored (default: the Hugging Face cache)", "DIRECTORY")
    ] = None
    hf_overrides: Annotated[Mapping[str, Any] | None, _MAPPING, Flag("overrides for config.json", "JSON")] = None
    speculative_config: Annotated[
        Mapping[str, Any] | None,
        _MAPPING,
        Flag('speculative decoding, like {"method": "ngram", "num_speculative_tokens": 4}', "JSON"),
    ] = None

    mm_processor_kwargs: Annotated[
        Mapping[str, Any] | None, _MAPPING, Flag('image preprocessing, like {"max_pixels": 802816}', "JSON")
    ] = None
    limit_mm_per_prompt: Annotated[
        Mapping[str, int] | None,
        _MAPPING,
        Flag('the limit on images in a prompt, like {"image": 4} or image=4', "JSON"),
    ] = None
    allowed_local_media_path: Annotated[
        PathLike | None, _PATH, Flag("requests may name files under it, as file: URLs", "DIRECTORY")
    ] = None
    allowed_media_domains: Annotated[
        Sequence[str], require_list(_STRING), Flag("requests may name URLs on these hosts", "HOST")
    ] = ()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Return the settings for the keywords of `LLM`. A keyword that is None takes its default."""
        names = get_declarations(Settings)
        refuse_keywords("LLM", keywords, [*names, *_VLLM_KEYWORDS])
        for name, value in keywords.items():
            if vllm_options.is_refused(name, value):
                raise LowbitError(f"{name}={value!r:.60} is not supported. {vllm_options.get_refusal_hint(name)}")
        return cls(**{name: keywords[name] for name in names if keywords.get(name) is not None})

    def __post_init__(self) -> None:
        validate_fields(self)
        self._check_dtypes()
        self._check_ranks()
        if self.limit_mm_per_prompt:
            self.limit_mm_per_prompt = _read_multimodal_limits(self.limit_mm_per_prompt)
        if self.kv_cache_memory_bytes is None:
            self.kv_cache_memory_bytes = _read_cache_bytes_from_environment()

    @property
    def reference(self) -> bool:
        """Whether the model runs in float32."""
        return self.dtype in _32_BIT_DTYPES

    @property
    def step_tokens(self) -> int:
        """The token budget of a step. An accelerator needs a larger batch than a CPU to be saturated."""
        return self.max_num_batched_tokens or (2048 if self.device in ("cuda", "npu") else 512)

    @property
    def int8_cache(self) -> bool:
        return self.kv_cache_dtype in _8_BIT_DTYPES

    def get_precision(self, *, weight_only: bool) -> "Precision":
        from lowbit.graph.backend import Precision  # it imports NumPy, which `--help` must not

        return Precision(self.reference, weight_only, self.int8_cache, self.dtype == "bfloat16")

    def _check_dtypes(self) -> None:
        if self.dtype not in (*_16_BIT_DTYPES, *_32_BIT_DTYPES):
            raise LowbitError(f"dtype={self.dtype!r:.60} is not supported. Use auto, bfloat16, float16 or float32.")
        cache_dtypes = _32_BIT_DTYPES if self.reference else (*_16_BIT_DTYPES, *_8_BIT_DTYPES)
        if self.kv_cache_dtype not in ("auto", *cache_dtypes):
            raise LowbitError(
                f"kv_cache_dtype={self.kv_cache_dtype!r:.60} is not supported: the cache has 16 bits, "
                "or 8 with 'int8', and always 32 with dtype='float32'. Use 'auto'."
            )

    def _check_ranks(self) -> None:
        if self.node_rank >= self.nnodes:
            raise make_value_error("node_rank", f"less than nnodes ({self.nnodes})", self.node_rank)
        num_ranks = self.tensor_parallel_size * self.pipeline_parallel_size
        if num_ranks % self.nnodes:
            raise LowbitError(
                f"nnodes is {self.nnodes}, but tensor_parallel_size times pipeline_parallel_size is {num_ranks}. "
                f"Every machine runs the same number of ranks, so make that a multiple of {self.nnodes}."
            )
        if self.nnodes > 1 and not self.master_addr:
            raise LowbitError("With nnodes above 1, master_addr must be the address of the machine with node_rank 0.")


def _read_multimodal_limits(limits: Mapping[str, Any]) -> dict[str, int]:
    """Return the limit for each modality. vLLM also accepts one in the form `{"count": 4}`."""
    refuse_keywords("limit_mm_per_prompt", limits, ("image", "video", "audio"))
    counts = {}
    for modality, limit in limits.items():
        count = limit.get("count") if isinstance(limit, Mapping) else limit
        counts[modality] = validate_integer(f"limit_mm_per_prompt's {modality}", count, 0)
    return counts


def _read_cache_bytes_from_environment() -> int | None:
    text = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if not re.fullmatch(r"(\d{0,9}\.?\d{1,9})?", text):
        raise make_value_error("VLLM_CPU_KVCACHE_SPACE", "a number of GiB, such as 4", text)
    return int(float(text or 0) * 2**30) or None
