"""Calibration text that the model generates for itself (Williams et al. 2024, "Self-calibration")."""

from collections.abc import Callable
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from lowbit.api.llm import LLM
from lowbit.core.arrays import Array
from lowbit.core.errors import LowbitError
from lowbit.engine.sampling_params import SamplingParams
from lowbit.quantizer.costs import GENERATION_BATCH_SIZE, get_cache_budget
from lowbit.quantizer.plan import Plan
from lowbit.text.tokenizer import Tokenizer

_PROMPTS_PATH = Path(__file__).with_name("openings.txt")
"""A line starts a text, or after `_USER_PREFIX` a conversation. The kinds alternate, so that any count is varied."""
_USER_PREFIX = "user: "


def generate_windows(plan: Plan, progress: Callable[[int, int], None]) -> Array:
    """Return int32 [samples, length]. Each window has its own seed, so it does not depend on its batch."""
    length = plan.sequence_length
    num_tokens = plan.num_samples * length
    logit_bias = dict.fromkeys(_list_placeholder_ids(plan), -100.0)
    windows = [prompt[: length - 1] for prompt in _make_prompts(plan)]
    with LLM(
        plan.checkpoint.directory,
        quantization="w8a16",
        device="cpu",
        threads=plan.num_threads,
        max_model_len=length,
        max_num_seqs=GENERATION_BATCH_SIZE,
        kv_cache_memory_bytes=get_cache_budget(plan),
        generation_config="vllm",
    ) as llm:
        requests = []
        for seed, window in enumerate(windows):
            params = SamplingParams(
                max_tokens=length - len(window), seed=seed, ignore_eos=True, detokenize=False, logit_bias=logit_bias
            )
            requests.append(llm.make_request({"prompt_token_ids": list(window)}, params))
        windows_by_id = {request.request_id: window for request, window in zip(requests, windows, strict=True)}
        with closing(llm.client.iter_updates(requests, is_streaming=True)) as updates:
            for index, update in enumerate(updates):
                if update.error:
                    raise LowbitError(
                        f"The model could not generate calibration text: {update.error} Pass --calibration FILE."
                    )
                windows_by_id[update.request_id] += update.token_ids
                if index % GENERATION_BATCH_SIZE == 0 and not update.finish_reason:
                    progress(sum(map(len, windows)), num_tokens)
    progress(num_tokens, num_tokens)
    return np.array(windows, np.int32)


def _list_placeholder_ids(plan: Plan) -> list[int]:
    vision = plan.architecture.vision
    token_ids = (vision.image_token_id, vision.video_token_id) if vision else ()
    return [token_id for token_id in token_ids if token_id is not None]


def _make_prompts(plan: Plan) -> list[list[int]]:
    tokenizer = Tokenizer.load(plan.checkpoint.directory)
    if tokenizer is None:
        token_ids = np.setdiff1d(np.arange(plan.architecture.vocab_size), _list_placeholder_ids(plan))
        prompts: list[list[int]] = np.random.default_rng(0).choice(token_ids, (plan.num_samples, 2)).tolist()
        return prompts

    def encode_line(line: str) -> list[int]:
        if line.startswith(_USER_PREFIX) and tokenizer.has_chat_template:
            messages = [{"role": "user", "content": line.removeprefix(_USER_PREFIX)}]
            return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
        return tokenizer.encode(line.removeprefix(_USER_PREFIX).replace("\\n", "\n"))

    lines = cycle(_PROMPTS_PATH.read_text("utf-8").splitlines())
    return [encode_line(line) for line in islice(lines, plan.num_samples)]
