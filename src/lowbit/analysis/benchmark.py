"""The four workloads that lowbit and its peers are timed on. docs/performance.md defines them."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowbit.api.llm import LLM
from lowbit.backends.cpu.backend import CpuBackend
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.engine.sampling_params import SamplingParams
from lowbit.parallel.runner import DistributedRunner

LONG_PROMPT_TOKENS = 512
PROMPT_TOKENS = 128
OUTPUT_TOKENS = 64
BATCH_SIZE = 16

_PRODUCT_TYPES = {0: "float", 4: "int4", 8: "int8", 16: "bfloat16"}

type GenerateFunction = Callable[[Array, int], object]
"""`generate(prompts, n)` generates exactly n greedy tokens for each row of token ids."""


class _Call(NamedTuple):
    num_requests: int
    prompt_tokens: int
    output_tokens: int


# The decode time is that of a long output, less that of its first token.
_CALLS = [
    _Call(1, LONG_PROMPT_TOKENS, 1),
    _Call(1, PROMPT_TOKENS, 1),
    _Call(1, PROMPT_TOKENS, OUTPUT_TOKENS + 1),
    _Call(BATCH_SIZE, PROMPT_TOKENS, 1),
    _Call(BATCH_SIZE, PROMPT_TOKENS, OUTPUT_TOKENS + 1),
]


class WorkloadTimer:
    """Keeps the minimum time of each call over all rounds."""

    def __init__(self, generate: GenerateFunction, vocab_size: int) -> None:
        self._generate = generate
        self._min_seconds = dict.fromkeys(_CALLS, math.inf)
        self._token_ids = np.arange(min(100, vocab_size // 2), min(40_000, vocab_size))  # avoids special tokens
        self._time_call(_Call(BATCH_SIZE, 16, 4))  # warm-up

    def run_round(self) -> None:
        for call, seconds in self._min_seconds.items():
            self._min_seconds[call] = min(seconds, self._time_call(call))

    def get_throughputs(self) -> dict[str, float]:
        """Return tokens per second, by workload."""
        prefill, first_token, all_tokens, batch_first_token, batch_all_tokens = self._min_seconds.values()
        return {
            "prefill": LONG_PROMPT_TOKENS / prefill,
            "decode": OUTPUT_TOKENS / (all_tokens - first_token),
            "batch_decode": BATCH_SIZE * OUTPUT_TOKENS / (batch_all_tokens - batch_first_token),
            "batch_total": BATCH_SIZE * (PROMPT_TOKENS + OUTPUT_TOKENS) / batch_all_tokens,
        }

    def _time_call(self, call: _Call) -> float:
        # New prompts never hit a prefix cache.
        prompts = np.random.default_rng().choice(self._token_ids, (call.num_requests, call.prompt_tokens))
        start_time = time.perf_counter()
        self._generate(prompts, call.output_tokens)
        return time.perf_counter() - start_time


def make_generate_function(llm: LLM) -> GenerateFunction:
    def generate_tokens(prompts: Array, num_tokens: int) -> None:
        params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
        llm.generate([{"prompt_token_ids": row} for row in prompts], params, use_tqdm=False)

    return generate_tokens


class Benchmark:
    """A model's throughput, and the machine's roofline if the back end can measure it."""

    def __init__(self, llm: LLM) -> None:
        if llm.max_model_len <= LONG_PROMPT_TOKENS:
            raise LowbitError(
                f"The workloads need a context of {LONG_PROMPT_TOKENS + 1} tokens, not {llm.max_model_len}."
            )
        self._backend = llm.backend
        self._timer = WorkloadTimer(make_generate_function(llm), llm.vocab_size)
        self._roofline = None
        if isinstance(llm.backend, CpuBackend) and not isinstance(llm.runner, DistributedRunner):
            self._roofline = llm.backend.roofline

    def run_round(self) -> None:
        self._timer.run_round()
        if self._roofline:
            self._roofline.measure()

    def get_throughputs(self) -> dict[str, float]:
        return self._timer.get_throughputs()

    def make_report(self) -> dict[str, Any]:
        """Return what `lowbit bench --json` prints."""
        throughputs = self.get_throughputs()
        workloads: dict[str, dict[str, Any]] = {name: {"tokens_per_second": rate} for name, rate in throughputs.items()}
        report = {"backend": self._backend.describe(), "workloads": workloads}
        roofline = self._roofline
        if not roofline:
            return report
        mean_context = PROMPT_TOKENS + OUTPUT_TOKENS // 2
        steps = {  # new tokens, rows of logits and cached tokens
            "prefill": (LONG_PROMPT_TOKENS, 1, 0),
            "decode": (1, 1, mean_context),
            "batch_decode": (BATCH_SIZE, BATCH_SIZE, BATCH_SIZE * mean_context),
        }
        for name, step in steps.items():
            resource, seconds = max(roofline.estimate_step_seconds(*step).items(), key=lambda limit: limit[1])
            workloads[name] |= {"limit": step[0] / seconds, "bound_by": resource}
        seconds = PROMPT_TOKENS / workloads["prefill"]["limit"] + OUTPUT_TOKENS / workloads["batch_decode"]["limit"]
        total_limit = (PROMPT_TOKENS + OUTPUT_TOKENS) / seconds
        workloads["batch_total"] |= {"limit": total_limit, "bound_by": "prefill and batch_decode"}
        operations = {_PRODUCT_TYPES[bits]: 2 * rate for bits, rate in roofline.products_per_second.items()}
        return report | {
            "memory_bytes_per_second": roofline.bytes_per_second,
            "operations_per_second": operations,
            "decode_step_bytes": round(roofline.estimate_step_bytes(*steps["decode"])),
        }
