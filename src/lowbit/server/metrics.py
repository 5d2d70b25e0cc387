"""Prometheus metrics under vLLM's names, and the status line."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lowbit.api.client import EngineClient
from lowbit.engine.messages import Update

logger = logging.getLogger("lowbit")

_LABELS = ("model_name", "engine")
_LATENCY_BUCKETS = [step * 10**power / 10_000 for power in range(7) for step in (10, 25, 50, 75)]
_LENGTH_BUCKETS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
# By vLLM's metric name: the field of `EngineStats`, and the help text.
_GAUGES = {
    "num_requests_running": ("num_running", "Sequences in the batch."),
    "num_requests_waiting": ("num_waiting", "Sequences that wait to be scheduled."),
    "kv_cache_usage_perc": ("cache_usage", "The fraction of the KV cache in use, from 0 to 1."),
}
_COUNTERS = {
    "prefix_cache_queries": ("num_prefix_queries", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("num_prefix_hits", "Prompt tokens found in the prefix cache."),
    "num_preemptions": ("num_preemptions", "Sequences preempted for lack of KV cache."),
    "spec_decode_num_draft_tokens": ("num_draft_tokens", "Draft tokens of speculative decoding."),
    "spec_decode_num_accepted_tokens": ("num_accepted_tokens", "Draft tokens that were accepted."),
}


@dataclass
class RequestTiming:
    """The timestamps of one HTTP request."""

    arrival_time: float
    progress: dict[tuple[str, int], tuple[float, int]] = field(default_factory=dict)
    """By request id and sequence index: the time of the last update, and the number of generated tokens."""


class Metrics(Collector):
    def __init__(self, client: EngineClient, model: str) -> None:
        self._client = client
        self._labels = (model, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._prompt_tokens = self._generated_tokens = 0
        self._last_status = (time.monotonic(), 0, 0)
        self._finished_sequences = Counter(
            "vllm:request_success", "Sequences that have ended.", [*_LABELS, "finished_reason"], registry=self._registry
        )
        self._ttft = self._add_histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _LATENCY_BUCKETS
        )
        self._inter_token_latency = self._add_histogram(
            "inter_token_latency_seconds", "From one token to the next.", _LATENCY_BUCKETS
        )
        self._e2e_latency = self._add_histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _LATENCY_BUCKETS
        )
        self._prompt_length = self._add_histogram("request_prompt_tokens", "Tokens of a prompt.", _LENGTH_BUCKETS)
        self._completion_length = self._add_histogram(
            "request_generation_tokens", "Tokens of a completion.", _LENGTH_BUCKETS
        )

    def record_first_update(self, num_prompt_tokens: int, timing: RequestTiming, now: float) -> None:
        """Record the first update of a request, whose sequences share one prompt."""
        self._prompt_tokens += num_prompt_tokens
        self._prompt_length.observe(num_prompt_tokens)
        self._ttft.observe(now - timing.arrival_time)

    def record_update(self, update: Update, timing: RequestTiming, now: float) -> None:
        sequence_key = update.request_id, update.index
        previous_time, num_tokens = timing.progress.get(sequence_key, (now, 0))
        if num_tokens:
            self._inter_token_latency.observe(now - previous_time)
        self._generated_tokens += len(update.token_ids)
        num_tokens += len(update.token_ids)
        timing.progress[sequence_key] = now, num_tokens
        if update.finish_reason:
            self._finished_sequences.labels(*self._labels, update.finish_reason).inc()
            self._e2e_latency.observe(now - timing.arrival_time)
            self._completion_length.observe(num_tokens)

    def collect(self) -> Iterator[Metric]:
        stats = self._client.get_stats()
        rows: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, float, str]] = [
            *((GaugeMetricFamily, name, getattr(stats, key), text) for name, (key, text) in _GAUGES.items()),
            *((CounterMetricFamily, name, getattr(stats, key), text) for name, (key, text) in _COUNTERS.items()),
            (CounterMetricFamily, "prompt_tokens", self._prompt_tokens, "Prompt tokens received, cached or not."),
            (CounterMetricFamily, "generation_tokens", self._generated_tokens, "Tokens generated."),
        ]
        for family_type, name, value, help_text in rows:
            family = family_type(f"vllm:{name}", help_text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family

    def format_text(self) -> bytes:
        return generate_latest(self._registry)

    def log_status(self) -> None:
        """Log the throughput since the last call and the engine's state, unless the server was idle."""
        previous_time, previous_prompt_tokens, previous_generated_tokens = self._last_status
        now = time.monotonic()
        self._last_status = now, self._prompt_tokens, self._generated_tokens
        num_prompt_tokens = self._prompt_tokens - previous_prompt_tokens
        num_generated_tokens = self._generated_tokens - previous_generated_tokens
        stats = self._client.get_stats()
        if num_prompt_tokens or num_generated_tokens or stats.num_running or stats.num_waiting:
            logger.info(
                "Prompts %.1f tokens/s, generation %.1f tokens/s; %d running, %d waiting; "
                "cache %.0f%% full, %.0f%% hits",
                num_prompt_tokens / (now - previous_time),
                num_generated_tokens / (now - previous_time),
                stats.num_running,
                stats.num_waiting,
                100 * stats.cache_usage,
                100 * stats.num_prefix_hits / max(stats.num_prefix_queries, 1),
            )

    def _add_histogram(self, name: str, help_text: str, buckets: list[float] | list[int]) -> Histogram:
        family = Histogram(f"vllm:{name}", help_text, _LABELS, buckets=buckets, registry=self._registry)
        return family.labels(*self._labels)
