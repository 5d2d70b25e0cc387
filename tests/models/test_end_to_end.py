"""The families whose layers differ most from Llama's, through `LLM`, several ranks and `quantize`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from lowbit import LLM, SamplingParams, quantize
from tests.support.chat_model import write_tokenizer
from tests.support.steps import relative_error
from tests.support.tiny import tiny_config, tiny_prompt, transformers_logits, write_tiny

FAMILIES = ("gemma3_text", "lfm2", "smollm3", "olmo2")
PROMPT = tiny_prompt(100).tolist()
SETTINGS = {"device": "cpu", "threads": 1, "max_model_len": 192}


def write_model(directory, family, **settings):
    """Write a tiny model with a tokenizer."""
    write_tokenizer(directory)
    return write_tiny(directory, family, **settings)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    lfm2_layers = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    return {
        family: write_model(
            tmp_path_factory.mktemp(family), family, vocab_size=512, **(lfm2_layers if family == "lfm2" else {})
        )
        for family in FAMILIES
    }


def compute_logits(directory, **settings):
    with LLM(directory, dtype="float32", max_num_batched_tokens=24, max_num_seqs=2, **SETTINGS, **settings) as llm:
        return llm.logits(PROMPT)


def test_two_ranks_match_transformers(directories, tmp_path):
    jobs = [
        (str(directory), {setting: 2})
        for directory in directories.values()
        for setting in ("tensor_parallel_size", "pipeline_parallel_size")
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    program = ["--nproc-per-node=2", "-m", __name__, json.dumps(jobs), tmp_path]
    result = subprocess.run(
        [*torchrun, *program], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr
    for index, (directory, settings) in enumerate(jobs):
        errors = relative_error(np.load(tmp_path / f"{index}.npy"), transformers_logits(Path(directory), PROMPT), -1)
        assert errors.max() < 1e-4, (directory, settings)


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_quantized_model_matches_transformers(tmp_path, family, method):
    """AWQ also folds scales into the norms, which must account for their offset and their other consumers."""
    settings = {"vocab_size": 512}
    if family == "gemma3":
        settings = {"text_config": tiny_config(family)["text_config"] | settings}
    directory = write_model(tmp_path / "float", family, **settings)
    output_directory = tmp_path / "quantized"
    options = {"samples": 8, "sequence_length": 48, "threads": 1, "no_eval": True}
    quantize(directory, output_directory, scheme="w8a16", method=method, **options)
    actual = compute_logits(output_directory)
    assert 1e-4 < relative_error(actual, transformers_logits(directory, PROMPT)) < 0.04
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(output_directory, dtype=torch.float32)
    with torch.no_grad():
        expected = reloaded(torch.tensor([PROMPT])).logits[0].numpy()
    assert relative_error(actual, expected) < 1e-3


def generate_logprobs(llm, prompts):
    """Return each prompt's tokens with their top log probabilities, and its count of cached tokens."""
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=3)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    results = [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]
    return results, [output.num_cached_tokens for output in outputs]


@pytest.mark.parametrize("quantization", [None, "w4a16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_bit_identical_under_any_schedule(directories, monkeypatch, family, quantization):
    directory = directories[family]
    is_recurrent = family == "lfm2"
    prompts = [PROMPT, PROMPT[:70] + PROMPT[:9], PROMPT[3:8] * 7]
    settings = SETTINGS | {"quantization": quantization}
    monkeypatch.setenv("LOWBIT_SPECULATE", "0")
    with LLM(directory, enable_prefix_caching=False, **settings) as llm:
        expected = [generate_logprobs(llm, [prompt])[0][0] for prompt in prompts]
    monkeypatch.delenv("LOWBIT_SPECULATE")

    draft_model = {"model": directory, "num_speculative_tokens": 3}
    ngram = {"method": "ngram", "num_speculative_tokens": 4}
    for step_tokens, speculation in ((5, ngram), (33, draft_model), (128, ngram)):
        options = {"max_num_batched_tokens": step_tokens, "max_num_seqs": 3, "speculative_config": speculation}
        with LLM(directory, **settings, **options) as llm:
            assert generate_logprobs(llm, prompts)[0] == expected
            actual, num_cached_tokens = generate_logprobs(llm, prompts)
            assert actual == expected
            assert any(num_cached_tokens) != is_recurrent
            if speculation is draft_model:
                assert (llm.client.get_stats().num_accepted_tokens > 0) != is_recurrent


def run_jobs(jobs, output_directory):
    """The entry point of each rank."""
    for index, (directory, settings) in enumerate(jobs):
        with contextlib.suppress(SystemExit):  # the other ranks exit when rank 0 closes a model
            np.save(output_directory / f"{index}.npy", compute_logits(directory, **settings))


if __name__ == "__main__":
    run_jobs(json.loads(sys.argv[1]), Path(sys.argv[2]))
