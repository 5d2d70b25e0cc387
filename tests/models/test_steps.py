"""Logits are independent of how tokens are divided into steps and cache blocks."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.steps import each_backend, make_batch, make_prompt_batch, relative_error, running
from tests.support.tiny import edit_tensors, tiny_prompt, write_tiny

pytestmark = each_backend

PROMPTS = [tiny_prompt(length, seed=length) for length in (70, 33, 5)]
HUGE_TOKEN = 0  # in no prompt


@pytest.fixture(scope="module", params=["llama", "mistral", "deepseek_v3", "gemma3_text", "lfm2"])
def directory(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("reference", [True, False])
def test_chunked_batches_match_full_prompts(make_backend, directory, reference):
    with running(directory, make_backend, reference=reference) as step:
        expected = [step(make_prompt_batch(prompt)) for prompt in PROMPTS]

        @settings(max_examples=6)
        @given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.permutations(range(9)))
        def check_schedule(chunk_sizes, blocks):
            num_computed = [0] * len(PROMPTS)
            step_index = 0
            while active := [index for index, prompt in enumerate(PROMPTS) if num_computed[index] < len(prompt)]:
                chunks = []
                expected_rows = []
                for index in active:
                    start = num_computed[index]
                    stop = start + chunk_sizes[(step_index + index) % len(chunk_sizes)]
                    chunks.append((PROMPTS[index][start:stop], start, blocks[3 * index : 3 * index + 3]))
                    expected_rows.append(expected[index][start:stop])
                    num_computed[index] = stop
                actual = step(make_batch(*chunks, sequence_slots=active))
                errors = relative_error(actual, np.concatenate(expected_rows), axis=-1)
                assert errors.max() < (1e-5 if reference else 2e-3)
                step_index += 1

        check_schedule()


def test_logits_indices_select_rows(make_backend, directory):
    prompt = PROMPTS[0]
    with running(directory, make_backend) as step:
        expected = step(make_prompt_batch(prompt))
        assert relative_error(step(make_prompt_batch(prompt, logits_indices=[3, 40, 69])), expected[[3, 40, 69]]) < 1e-5
        assert step(make_batch((prompt[:-1], 0, [7, 8, 9]), logits_indices=[])).shape == (0, expected.shape[1])
        assert relative_error(step(make_batch((prompt[-1:], 69, [7, 8, 9]))), expected[-1:]) < 1e-5


@pytest.mark.parametrize("family", ["granite", "granitemoe"])
@pytest.mark.parametrize("reference", [True, False])
def test_non_finite_values_do_not_affect_other_sequences(make_backend, tmp_path, family, reference):
    def add_overflow(tensors):
        tensors["model.embed_tokens.weight"][HUGE_TOKEN] = torch.finfo().max  # Granite's multiplier makes it infinite
        return tensors

    edit_tensors(write_tiny(tmp_path, family), add_overflow)
    prompt = PROMPTS[2]
    overflowing_prompt = [HUGE_TOKEN] * 40
    with running(tmp_path, make_backend, reference=reference) as step:
        expected = step(make_batch((prompt, 0, [5])))
        batched = step(make_batch((overflowing_prompt, 0, [0, 1]), (prompt, 0, [2])))
        assert not np.isfinite(batched[:40]).any()
        assert relative_error(batched[40:], expected) < 1e-3
        assert relative_error(step(make_batch((prompt, 0, [0]))), expected) < 1e-3  # a reused block

        prefix = PROMPTS[1]
        expected = step(make_prompt_batch(prefix))[32:]
        step(make_batch(([*prefix[:32], HUGE_TOKEN], 0, [6, 7])))
        assert relative_error(step(make_batch((prefix[32:], 32, [6, 8]))), expected) < 1e-3  # a shared prefix
