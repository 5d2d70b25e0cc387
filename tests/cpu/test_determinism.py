"""A request's logits have the same bits in any batch, in any chunks and on any number of threads."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit.backends.cpu.isa import list_supported_isas
from lowbit.core.batch import BatchLimits
from tests.support.steps import cpu_backend, make_batch, make_prompt_batch, running
from tests.support.tiny import tiny_prompt, write_tiny

LIMITS = BatchLimits(num_tokens=700, num_sequences=3, num_logit_rows=700, context_length=704, num_blocks=70)
PROMPTS = [tiny_prompt(length, seed=length) % 250 for length in (600, 290, 40)]  # contexts of three, two and one chunk
BLOCK_TABLES = [range(index, 66, 3) for index in range(3)]
FIXTURES = ["qwen2_awq_w4g64_tied", "llama_ct_w8a8_static", "deepseek_v2_ct_w4a16"]
CHUNK_SIZES = [0, 1, 1, 2, 3, 5, 9, 70, 150]
BEST_ISA = list_supported_isas()[-1]


def generate_schedule(rng):
    """Yield each step's ranges of tokens by prompt index. Mixed steps alternate with steps of a single token."""
    starts = [0] * len(PROMPTS)
    for step_index in count():
        if starts == [len(prompt) for prompt in PROMPTS]:
            return
        chunks = {}
        for index, prompt in enumerate(PROMPTS):
            size = rng.choice(CHUNK_SIZES) if step_index % 2 else int(step_index % 3 == index)
            if tokens := range(starts[index], min(starts[index] + size, len(prompt))):
                chunks[index] = tokens
                starts[index] = tokens.stop
        if chunks:
            yield chunks


def assert_logits_are_schedule_invariant(directory, isa, num_threads, reference=False):
    with running(directory, cpu_backend(isa, 1), reference=reference, limits=LIMITS) as model:
        prompt_logits = [model(make_prompt_batch(prompt)) for prompt in PROMPTS]

    with running(directory, cpu_backend(isa, num_threads), reference=reference, limits=LIMITS) as model:

        @settings(max_examples=3)
        @given(st.integers(0, 2**32))
        def check_schedule(seed):
            for chunks in generate_schedule(np.random.default_rng(seed)):
                sequences = [(PROMPTS[i][tokens], tokens.start, BLOCK_TABLES[i]) for i, tokens in chunks.items()]
                actual = model(make_batch(*sequences, sequence_slots=list(chunks)))
                expected = np.concatenate([prompt_logits[i][tokens] for i, tokens in chunks.items()])
                np.testing.assert_array_equal(actual, expected)

        check_schedule()


@pytest.mark.parametrize("isa", list_supported_isas(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", FIXTURES)
def test_quantized_logits_are_schedule_invariant(request, name, isa):
    assert_logits_are_schedule_invariant(request.config.rootpath / "tests/fixtures" / name, isa, num_threads=5)


@pytest.mark.parametrize("reference", [False, True], ids=["fast", "reference"])
@pytest.mark.parametrize("num_threads", [2, 9])
def test_sliding_window_logits_are_schedule_invariant(tmp_path, num_threads, reference):
    write_tiny(tmp_path, "mistral", sliding_window=300, vocab_size=250, max_position_embeddings=1024)
    assert_logits_are_schedule_invariant(tmp_path, BEST_ISA, num_threads, reference)


@pytest.mark.parametrize("reference", [False, True], ids=["fast", "reference"])
@pytest.mark.parametrize("family", ["gemma3_text", "lfm2", "smollm3", "olmo2"])
def test_family_logits_are_schedule_invariant(tmp_path, family, reference):
    write_tiny(tmp_path, family, vocab_size=250, max_position_embeddings=1024)
    assert_logits_are_schedule_invariant(tmp_path, BEST_ISA, num_threads=5, reference=reference)
