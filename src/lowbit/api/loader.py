"""From a model's name and settings to an engine: open, build, shard, load, measure and allocate."""

import logging
import os
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lowbit.api import sizing
from lowbit.api.generation_config import read_generation_config, read_sampling_defaults
from lowbit.api.input_processor import InputProcessor
from lowbit.api.multimodal_inputs import MediaReader
from lowbit.api.ranks import Rank, get_parallel_config, get_rank_info
from lowbit.api.settings import PathLike, Settings
from lowbit.api.speculative import DraftConfig, NgramConfig, choose_speculation
from lowbit.backends import choose_device, create_backend, cuda
from lowbit.backends.out_of_memory import refuse_out_of_memory
from lowbit.core.batch import BatchLimits
from lowbit.core.config import Config
from lowbit.core.errors import LowbitError
from lowbit.core.machine import count_usable_cores
from lowbit.engine.core import EngineCore
from lowbit.engine.encoder_cache import EncoderCache
from lowbit.engine.grammar_cache import GrammarCache
from lowbit.engine.sampling_params import SamplingParams
from lowbit.engine.speculative.draft_model import DraftModel
from lowbit.engine.speculative.ngram import PromptLookup
from lowbit.engine.speculative.proposer import Speculator
from lowbit.formats.hub import resolve_model_directory
from lowbit.formats.on_load import apply_quantization
from lowbit.formats.source import Checkpoint
from lowbit.graph.backend import Backend, EncoderRunner, MemoryRequest, ModelRunner, Precision
from lowbit.graph.model_graph import ModelGraph
from lowbit.models import Architecture, read_architecture
from lowbit.models.overrides import apply_overrides
from lowbit.parallel.launch import RankInfo
from lowbit.text.end_tokens import read_end_token_ids, read_eos_ids
from lowbit.text.tokenizer import Tokenizer, make_missing_tokenizer_error

logger = logging.getLogger("lowbit")

_LARGE_GPU_BYTES = 40 * 10**9
_LARGE_GPU_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Model:
    """A model whose config and headers are valid, with its full graphs. No weight has been read."""

    name: PathLike
    settings: Settings
    directory: Path
    config: Config
    architecture: Architecture
    graph: ModelGraph
    encoder_graph: ModelGraph | None
    precision: Precision
    format_label: str
    fingerprint: Any
    """JSON values that must be equal on all ranks."""
    rank: int
    num_local_ranks: int
    num_threads: int
    weight_bytes: int
    """The mean over the ranks."""
    start_time: float

    @property
    def context_length(self) -> int:
        """The requested length. The cache may not allow it."""
        return self.settings.max_model_len or self.architecture.max_context


@dataclass(frozen=True)
class LoadedModel:
    backend: Backend
    runner: ModelRunner
    encoder: EncoderRunner | None
    limits: BatchLimits


@dataclass(frozen=True)
class LoadedEngine:
    engine: EngineCore
    backend: Backend
    runner: ModelRunner
    input_processor: InputProcessor
    defaults: SamplingParams
    resources: ExitStack
    """Closes the back ends and the ranks."""
    get_failure: Callable[[], str | None]
    """Returns the cause, once a rank has died or hangs."""


def load(name: PathLike, settings: Settings) -> LoadedEngine:
    """Load a model in one process, or as rank 0. Invalid small files are refused before any weight is read."""
    settings = resolve_device(settings)
    speculation = choose_speculation(settings)
    rank_info = get_rank_info(settings)
    model = open_model(name, settings, rank_info)
    vision, vocab_size = model.architecture.vision, model.architecture.vocab_size
    tokenizer = load_tokenizer(model)
    generation_config = read_generation_config(model.directory, settings.generation_config)
    defaults = read_sampling_defaults(generation_config)
    end_ids = _read_end_ids(model, tokenizer, generation_config)
    media = create_media_reader(model)
    if model.graph.has_state:
        level = logging.WARNING if settings.speculative_config else logging.INFO
        logger.log(level, "The model has recurrent layers, so prefix caching and speculative decoding are disabled.")
        speculation = None
    draft = open_draft(speculation, model, tokenizer) if isinstance(speculation, DraftConfig) else None
    draft_bytes = draft.weight_bytes if draft else 0

    with ExitStack() as resources:
        rank = Rank(rank_info, model.directory, settings) if rank_info else None
        if rank:
            resources.callback(rank.close)
            loaded = load_on_rank(rank, model, media, draft_bytes)
        else:
            loaded = load_model(model, media, draft_bytes, resources)
        speculator = None
        if isinstance(speculation, NgramConfig):
            speculator = Speculator(
                PromptLookup(speculation.min_length, speculation.max_length), speculation.num_tokens
            )
        elif speculation and draft:
            speculator = Speculator(_load_draft(draft, loaded, vocab_size, resources), speculation.num_tokens)
        grammars = GrammarCache(tokenizer, vocab_size, end_ids) if tokenizer else None
        engine = EngineCore(
            loaded.runner,
            loaded.limits,
            tokenizer,
            end_ids,
            cache_windows=model.graph.cache_windows,
            has_state=model.graph.has_state,
            prefix_caching=settings.enable_prefix_caching and not model.graph.has_state,
            encoder=EncoderCache(partial(vision.encode, loaded.encoder)) if vision and loaded.encoder else None,
            speculator=speculator,
            grammars=grammars,
        )
        if settings.device == "cpu":
            block_bytes = loaded.runner.block_bytes * model.num_local_ranks
            resources.enter_context(sizing.reserve_cache(engine.cache.pool, block_bytes))
        context_length, seeds = loaded.limits.context_length, random.Random(settings.seed)
        input_processor = InputProcessor(
            model.directory,
            tokenizer,
            vocab_size,
            context_length,
            settings.max_logprobs,
            seeds,
            end_ids,
            media,
            grammars,
        )
        get_failure = rank.get_failure if rank else lambda: None
        return LoadedEngine(
            engine, loaded.backend, loaded.runner, input_processor, defaults, resources.pop_all(), get_failure
        )


def resolve_device(settings: Settings) -> Settings:
    """Return `settings` with a device in place of "auto", and with the defaults that depend on the device."""
    settings = replace(settings, device=choose_device(settings.device, settings.backend))
    if (
        settings.device == "cuda"
        and not settings.max_num_batched_tokens
        and cuda.get_total_memory() >= _LARGE_GPU_BYTES
    ):
        return replace(settings, max_num_batched_tokens=_LARGE_GPU_STEP_TOKENS)
    return settings


def open_model(name: PathLike, settings: Settings, rank_info: RankInfo | None = None) -> Model:
    """Read the config and the headers, build the graphs, and refuse a model that cannot fit in host memory."""
    directory = _locate_files(name, settings, settings.revision, weights=True)
    start_time = time.perf_counter()
    checkpoint = Checkpoint(directory)
    config = apply_overrides(checkpoint.config, settings.hf_overrides or {})
    architecture = read_architecture(config)
    if (settings.max_model_len or 0) > architecture.max_context:
        raise LowbitError(
            f"max_model_len is {settings.max_model_len}, but the model's config.json allows "
            f"{architecture.max_context} tokens. Lower it, or leave it out."
        )
    num_local_ranks = rank_info.num_local_ranks if rank_info else 1
    num_threads = settings.threads or max(count_usable_cores() // num_local_ranks, 1)
    quantized = apply_quantization(checkpoint, settings.quantization, num_threads)
    graph = architecture.build_graph(quantized.source)
    encoder_graph = architecture.vision.build_graph(quantized.source) if architecture.vision else None
    checkpoint.check_unused_tensors()

    weights = graph.list_weights() + (encoder_graph.list_weights() if encoder_graph else [])
    weight_bytes = sum(weight.num_bytes for weight in weights)
    if rank_info:
        get_parallel_config(settings).check_model(graph, encoder_graph)
        weight_bytes //= rank_info.num_ranks
    if settings.device == "cpu":  # Otherwise weights only pass through the host.
        required_bytes = sizing.estimate_loading_bytes(settings, architecture, weight_bytes) * num_local_ranks
        hint = "Free some, or use a smaller or quantized model (-q w4a16)."
        sizing.require_memory(f"The model {name}", required_bytes, hint)
    digest = checkpoint.compute_digest() if rank_info and not rank_info.is_single_node else None
    return Model(
        name=name,
        settings=settings,
        directory=directory,
        config=config,
        architecture=architecture,
        graph=graph,
        encoder_graph=encoder_graph,
        precision=settings.get_precision(weight_only=quantized.weight_only),
        format_label=quantized.label,
        fingerprint=[checkpoint.nbytes, config.values, digest],
        rank=rank_info.rank if rank_info else 0,
        num_local_ranks=num_local_ranks,
        num_threads=num_threads,
        weight_bytes=weight_bytes,
        start_time=start_time,
    )


def open_draft(config: DraftConfig, target: Model, tokenizer: Tokenizer | None) -> Model:
    """Open a draft model for `target`, whose tokenizer is `tokenizer`."""
    settings = replace(target.settings, tokenizer=None, chat_template=None, hf_overrides=None, **config.settings)
    draft = open_model(config.model, settings)
    if draft.graph.has_state:
        raise LowbitError(
            f"speculative_config's model {config.model} has recurrent layers, which cannot discard a rejected token. "
            "Choose a model that has only attention layers."
        )
    target_size, draft_size = target.architecture.vocab_size, draft.architecture.vocab_size
    if tokenizer and (draft_tokenizer := load_tokenizer(draft)):
        # Related models may differ in their last, special tokens, which rejects few drafts.
        token_ids = range(0, min(target_size, draft_size), 61)
        num_equal = sum(tokenizer.token_bytes(token) == draft_tokenizer.token_bytes(token) for token in token_ids)
        is_compatible = num_equal >= 0.95 * len(token_ids)
    else:
        is_compatible = target_size == draft_size
    if not is_compatible:
        raise LowbitError(
            f"speculative_config's model {config.model} has another tokenizer ({draft_size} tokens) than the main "
            f"model ({target_size}). Choose a smaller model of the same family."
        )
    return draft


def create_media_reader(model: Model) -> MediaReader | None:
    vision = model.architecture.vision
    return MediaReader(model.directory, model.config, vision, model.settings) if vision else None


def load_on_rank(rank: Rank, model: Model, media: MediaReader | None, draft_bytes: int = 0) -> LoadedModel:
    """Load this rank's shard, and wait for the other ranks. Raise the first failure of any of them."""
    return rank.watchdog.run_task(partial(load_model, model, media, draft_bytes, rank.resources, rank))


def load_model(
    model: Model, media: MediaReader | None, draft_bytes: int, resources: ExitStack, rank: Rank | None = None
) -> LoadedModel:
    """Shard and load the weights, and allocate the cache. `draft_bytes` of weights will be loaded afterward."""
    communicator = rank.connect(model.fingerprint) if rank else None
    parallel_config = get_parallel_config(model.settings)
    graph = parallel_config.get_rank_graph(model.graph, model.rank)
    encoder_graph = parallel_config.get_rank_encoder(model.encoder_graph, model.rank)

    open_time = time.perf_counter()
    with refuse_out_of_memory(_describe_out_of_memory(model)):
        backend = _create_backend(model, resources, is_pipeline_stage=parallel_config.pipeline_parallel_size > 1)
        runner = backend.load_graph(graph, communicator)
        encoder = backend.load_encoder(encoder_graph, communicator) if encoder_graph else None
    weights_time = time.perf_counter()

    request = _make_memory_request(model, runner, encoder, media)
    if rank:
        runner = rank.create_runner(runner, encoder, graph, model.architecture.vocab_size)
        encoder = runner.run_encoder if encoder else None
    device_bytes = runner.measure_cache_budget(request)
    if device_bytes:
        device_bytes += request.limits.num_sequences * runner.state_bytes  # The measurement allocated these.
        if draft_bytes:  # A quarter is for the draft model's steps and cache.
            device_bytes = max(device_bytes - draft_bytes, 0) * 3 // 4
    cache = _get_cache_layout(model, runner)
    limits = sizing.fit_limits(
        model.settings, model.architecture.max_context, cache, device_bytes, model.num_local_ranks
    )
    if rank:
        limits = rank.reduce_limits(limits)
    runner.allocate_cache(limits)

    _log_startup(model, backend, open_time, weights_time, parallel_config.tensor_parallel_size)
    logger.info(
        "Context of %d tokens%s; cache of up to %s for %d tokens",
        limits.context_length,
        "" if model.settings.max_model_len else " (the most that the model and the cache allow)",
        sizing.format_bytes(cache.count_bytes(limits)),
        cache.count_tokens(limits),
    )
    return LoadedModel(backend, runner, encoder, limits)


def _load_draft(draft: Model, target: LoadedModel, target_vocab_size: int, resources: ExitStack) -> DraftModel:
    open_time = time.perf_counter()
    with refuse_out_of_memory(_describe_out_of_memory(draft)):
        backend = _create_backend(draft, resources)
        runner = backend.load_graph(draft.graph)
    weights_time = time.perf_counter()

    device_bytes = runner.measure_cache_budget(_make_memory_request(draft, runner))
    if device_bytes is None:
        budget = sizing.get_unreserved_memory() // 8
    else:
        budget = min(device_bytes, target.limits.num_blocks * target.runner.block_bytes // 4)
    limits = sizing.fit_draft_limits(target.limits, draft.context_length, _get_cache_layout(draft, runner), budget)
    runner.allocate_cache(limits)
    _log_startup(draft, backend, open_time, weights_time)

    vocab_size = min(target_vocab_size, draft.architecture.vocab_size)
    draft_model = DraftModel(runner, limits, vocab_size, draft.graph.cache_windows)
    if device_bytes is None:
        resources.enter_context(sizing.reserve_cache(draft_model.cache.pool, runner.block_bytes))
    return draft_model


def _create_backend(model: Model, resources: ExitStack, *, is_pipeline_stage: bool = False) -> Backend:
    settings = model.settings
    if settings.kv_cache_dtype.startswith("fp8"):
        logger.warning("kv_cache_dtype=%s selects lowbit's 8-bit cache, which is int8.", settings.kv_cache_dtype)
    use_cuda_graphs = not (settings.enforce_eager or is_pipeline_stage)
    backend = create_backend(
        settings.device,
        settings.backend,
        model.precision,
        model.num_threads,
        model.weight_bytes,
        graphs=use_cuda_graphs,
    )
    resources.callback(backend.close)
    return backend


def _describe_out_of_memory(model: Model) -> str:
    return (
        f"Device {model.settings.device!r} ran out of memory while {sizing.format_bytes(model.weight_bytes)} of "
        "weights were loaded. Free some, raise tensor_parallel_size, or use a smaller or quantized model (-q w4a16)."
    )


def _get_cache_layout(model: Model, runner: ModelRunner) -> sizing.CacheLayout:
    return sizing.CacheLayout(model.graph.cache_windows, runner.block_bytes, runner.state_bytes)


def _make_memory_request(
    model: Model, runner: ModelRunner, encoder: EncoderRunner | None = None, media: MediaReader | None = None
) -> MemoryRequest:
    def encode_largest() -> None:
        if encoder and media:
            list(media.vision.encode(encoder, media.make_largest_item(model.context_length)))

    settings = model.settings
    limits = sizing.make_limits(settings, model.context_length, num_blocks=1)
    min_cache_bytes = sizing.get_min_cache_bytes(settings, model.context_length, _get_cache_layout(model, runner))
    return MemoryRequest(limits, settings.gpu_memory_utilization, min_cache_bytes, encode_largest)


def _log_startup(
    model: Model, backend: Backend, open_time: float, weights_time: float, num_tensor_ranks: int = 1
) -> None:
    end_time = time.perf_counter()
    logger.info(
        "Loaded %s (%s) in %.1f s (headers and tokenizer %.1f, weights %.1f, kernels %.1f): %s%s",
        model.architecture.name,
        model.format_label,
        end_time - model.start_time,
        open_time - model.start_time,
        weights_time - open_time,
        end_time - weights_time,
        f"{num_tensor_ranks} tensor ranks, each " if num_tensor_ranks > 1 else "",
        backend.describe(),
    )


def load_tokenizer(model: Model) -> Tokenizer | None:
    settings, directory = model.settings, model.directory
    if settings.tokenizer and settings.tokenizer != model.name:
        directory = _locate_files(settings.tokenizer, settings, None, weights=False)  # `revision` is the model's
    tokenizer = Tokenizer.load(directory)
    if tokenizer is None and (settings.tokenizer or settings.chat_template):
        raise make_missing_tokenizer_error(directory)
    if tokenizer and settings.chat_template:
        return tokenizer.with_template(_read_chat_template(os.fspath(settings.chat_template)))
    return tokenizer


def _read_chat_template(setting: str) -> str:
    """Return the contents of the file that `setting` names, or else `setting` itself."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        path = Path(setting).expanduser()
        return path.read_text("utf-8-sig") if path.exists() else setting
    except (OSError, ValueError) as error:
        raise LowbitError(f"chat_template must be Jinja text or a UTF-8 file of it: {error}") from error


def _read_end_ids(model: Model, tokenizer: Tokenizer | None, generation_config: Config) -> frozenset[int]:
    end_ids = read_end_token_ids(model.directory, tokenizer)
    if model.settings.generation_config != "auto":
        end_ids |= read_eos_ids(generation_config)
    return frozenset(token_id for token_id in end_ids if token_id < model.architecture.vocab_size)


def _locate_files(name: PathLike, settings: Settings, revision: str | None, *, weights: bool) -> Path:
    download_dir = os.fspath(settings.download_dir) if settings.download_dir else None
    return resolve_model_directory(os.fspath(name), revision=revision, download_dir=download_dir, weights=weights)
