import _thread
import gc
import io
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

from lowbit import LLM, LowbitError, SamplingParams
from tests.support.chat_model import WEIGHTS, write_chat_model

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
PROMPTS = [{"prompt_token_ids": np.random.default_rng(size).integers(4, 512, size)} for size in (1, 30, 45, 70)]
MESSAGES = [{"role": "user", "content": "hello world"}]


def load_llm(directory, **settings):
    return LLM(directory, **{"dtype": "float32", "threads": 1, "max_model_len": 128, **settings})


def get_token_ids(results):
    return [output.token_ids for result in results for output in result.outputs]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat model"))


@pytest.fixture(scope="module")
def llm(directory):
    with load_llm(directory) as llm:
        yield llm


def patch_run_step(monkeypatch, llm, action):
    run_step = llm.engine.run_step
    monkeypatch.setattr(llm.engine, "run_step", lambda: action(run_step()))


def test_logits_match_fixture_in_any_chunks():
    expected = load_file(WEIGHTS / "expected.safetensors")
    prompt = {"prompt_token_ids": expected["input_ids"][0]}
    with load_llm(WEIGHTS, max_num_batched_tokens=7) as llm:
        for _ in ("fresh", "cached"):
            logits = llm.logits(prompt)
            assert logits.dtype == np.float32
            np.testing.assert_allclose(logits, expected["logits"][0], atol=1e-4)
        (result,) = llm.generate(prompt, GREEDY)
        assert (result.outputs[0].token_ids[0], result.outputs[0].text) == (expected["logits"][0, -1].argmax(), "")
        with pytest.raises(LowbitError, match=r"tokenizer\.json"):
            llm.generate("hello")


@pytest.mark.parametrize("params", [GREEDY, replace(GREEDY, temperature=1, top_p=0.9, seed=5, n=2)])
def test_tokens_are_independent_of_batching_caching_and_preemption(directory, params):
    with load_llm(directory, enable_prefix_caching=False) as llm:
        expected = get_token_ids(llm.generate(prompt, params)[0] for prompt in PROMPTS)
    with load_llm(directory) as llm:
        assert get_token_ids(llm.generate(PROMPTS, params)) == expected
        cached = llm.generate(PROMPTS, params)
        assert get_token_ids(cached) == expected
        assert [result.num_cached_tokens for result in cached] == [0, 0, 32, 64]
    with load_llm(directory, max_num_seqs=4, max_num_batched_tokens=16, kv_cache_memory_bytes=420_000) as llm:
        assert llm.engine.scheduler.limits.num_blocks == 4
        assert get_token_ids(llm.generate(PROMPTS, params)) == expected


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_logits_are_bitwise_independent_of_scheduling(directory, dtype):
    params = replace(GREEDY, max_tokens=40, logprobs=-1)
    options = {"dtype": dtype, "max_logprobs": -1}

    def get_logprobs(results):
        return [[[entry.logprob for entry in row.values()] for row in item.outputs[0].logprobs] for item in results]

    with load_llm(directory, enable_prefix_caching=False, **options) as llm:
        llm.engine.speculator = None
        expected, logits = get_logprobs(llm.generate(item, params)[0] for item in PROMPTS), llm.logits(PROMPTS[-1])
        four_blocks = 4 * llm.runner.block_bytes
    for threads in (1, 3):
        with load_llm(directory, threads=threads, **options) as llm:
            assert get_logprobs(llm.generate(PROMPTS, params)) == expected
            assert get_logprobs(llm.generate(PROMPTS, params)) == expected
            assert llm.client.get_stats().num_prefix_hits
        small_limits = {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": four_blocks}
        with load_llm(directory, threads=threads, **small_limits, **options) as llm:
            assert np.array_equal(llm.logits(PROMPTS[-1]), logits)
            assert get_logprobs(llm.generate(PROMPTS, params)) == expected
            assert llm.client.get_stats().num_preemptions


def test_client_delivers_each_step_once_and_fails_open_requests_on_close(directory):
    queue = SimpleQueue()
    with load_llm(directory) as llm:
        llm.engine.speculator = None
        llm.engine._get_max_step_seconds = lambda: float("inf")
        requests = [llm.make_request(prompt, GREEDY) for prompt in PROMPTS]
        llm.client.add_requests(requests, queue.put)
        assert [len(queue.get(timeout=30)) for _ in range(24)] == [4] * 24
        stats = llm.client.get_stats()
        assert (stats.num_running, stats.num_waiting, stats.cache_usage, stats.num_prefix_queries) == (0, 0, 0, 146)
        llm.client.add_requests([llm.make_request("hello", replace(GREEDY, n=4096))], queue.put)
    ends = [update for _ in range(queue.qsize()) for update in queue.get() if update.finish_reason]
    assert (len(ends), llm.client.is_alive) == (4096, False)
    assert "closed" in ends[-1].error


def test_unseeded_requests_differ_and_follow_model_seed(directory):
    completions = []
    for seed in (3, 3, 4):
        with load_llm(directory, seed=seed) as llm:
            completions.append(get_token_ids(llm.generate(["hello"] * 2)))
    assert completions[0] == completions[1] != completions[2]
    assert completions[0][0] != completions[0][1]


def test_chat_matches_transformers_tokens_and_text(llm, directory):
    oracle = AutoTokenizer.from_pretrained(directory)
    results = llm.chat([MESSAGES, MESSAGES], GREEDY, chat_template_kwargs={"speaker": "gull"})
    expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True, speaker="gull", return_dict=False)
    assert [result.prompt_token_ids for result in results] == [expected] * 2
    output = results[0].outputs[0]
    assert output.text == oracle.decode(output.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["messages", "chat_template"])
def test_template_variables_cannot_replace_arguments(llm, name):
    with pytest.raises(LowbitError, match=name):
        llm.chat_prompt(MESSAGES, chat_template_kwargs={name: "{{ messages }}"})


def test_stream_equals_generate(llm):
    output = llm.generate("hello", GREEDY)[0].outputs[0]
    updates = list(llm.stream("hello", GREEDY))
    assert "".join(update.text for update in updates) == output.text
    assert [update.finish_reason for update in updates] == [None] * 23 + ["length"]


def test_stop_strings_and_stop_tokens(llm):
    (letter,) = llm.get_tokenizer().encode("q", add_special_tokens=False)

    def get_finish(**options):
        output = llm.generate("hello", SamplingParams(allowed_token_ids=[letter], **options))[0].outputs[0]
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    assert get_finish(stop="qqq") == ("", 3, "stop", "qqq")
    assert get_finish(stop="qqq", include_stop_str_in_output=True, max_tokens=3) == ("qqq", 3, "stop", "qqq")
    assert get_finish(stop="qqq", max_tokens=2) == ("qq", 2, "length", None)
    assert get_finish(stop="qq", min_tokens=4) == ("qqq", 5, "stop", "qq")
    assert get_finish(stop_token_ids=[letter]) == ("", 1, "stop", letter)
    assert get_finish(stop_token_ids=[letter], include_stop_str_in_output=True) == ("q", 1, "stop", letter)
    assert get_finish(detokenize=False) == ("", 16, "length", None)


def test_bad_words_are_never_generated(llm):
    letters = llm.get_tokenizer().encode("zq", add_special_tokens=False)
    params = SamplingParams(allowed_token_ids=letters, max_tokens=60, seed=0, temperature=100)
    assert "zq" in llm.generate("hello", params)[0].outputs[0].text
    assert "zq" not in llm.generate("hello", replace(params, bad_words=["zq"]))[0].outputs[0].text


def test_ids_beyond_tokenizer_decode_to_empty_text(tmp_path):
    small = Tokenizer(models.BPE({"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3}, []))
    with load_llm(write_chat_model(tmp_path, small)) as llm:
        [result] = llm.generate([3, 500], SamplingParams(max_tokens=1, prompt_logprobs=0))
        assert llm.get_tokenizer().decode([3, 500]) == "a"
    assert result.prompt_logprobs[1][500].decoded_token == ""


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "0 tokens.*128"),
        ({"prompt_token_ids": []}, {}, "0 tokens.*128"),
        ({"prompt_token_ids": [1] * 128}, {}, "128 tokens.*128"),
        ({"prompt_token_ids": [1] * 129}, {"max_tokens": 0, "prompt_logprobs": 0}, "129 tokens.*128"),
        ({"prompt_token_ids": [1] * 120}, {"min_tokens": 10}, "120 tokens.*10.*128"),
        ({"prompt": "long " * 10_000}, {}, "40001 tokens.*128"),
        ({"prompt": "long " * 100_000}, {}, r"more than \d{5} tokens.*128"),
        ({"prompt": "hi", "cache_salt": ""}, {}, "cache_salt"),
        ({"prompt": "hi", "cache_salt": 7}, {}, "cache_salt"),
        ({"prompt_token_ids": [1, 512]}, {}, "id 512.*512 tokens"),
        ({"prompt_token_ids": [-1]}, {}, "id -1.*512 tokens"),
        ({"prompt_token_ids": [1.5]}, {}, "integers"),
        ({"prompt_token_ids": [[1, 2]]}, {}, "flat list"),
        ({"prompt": "hi", "multi_modal_data": {"image": 1}}, {}, "multi_modal_data"),
        ({"prompt_embeds": 1}, {}, "prompt_embeds"),
        (7, {}, "must be text"),
        ("hi", {"logit_bias": {600: 1}}, "logit_bias.*600"),
        ("hi", {"allowed_token_ids": [600]}, "allowed_token_ids.*600"),
        ("hi", {"logprobs": 21}, "21.*20"),
        ("hi", {"prompt_logprobs": -1}, "max_logprobs"),
    ],
)
def test_invalid_prompts_are_refused(llm, prompt, options, message):
    with pytest.raises(LowbitError, match=message):
        llm.generate(["fine", prompt], SamplingParams(**options))


def test_params_are_validated_after_mutation(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(LowbitError, match="top_p"):
        llm.generate("hi", params)
    with pytest.raises(LowbitError, match="2 prompts and 1"):
        llm.generate(["a", "b"], [GREEDY])


def test_error_is_raised_unless_another_request_succeeds(llm):
    unsatisfiable = SamplingParams(allowed_token_ids=[2], min_tokens=1)
    failed, succeeded = llm.generate(["a", "b"], [unsatisfiable, GREEDY])
    assert (failed.outputs[0].finish_reason, succeeded.error, len(succeeded.outputs[0].token_ids)) == (
        "error",
        None,
        24,
    )
    for call in (llm.generate, llm.stream):
        with pytest.raises(LowbitError, match="no token"):
            list(call("a", unsatisfiable))


def test_threads_share_batches(llm, monkeypatch):
    expected, sizes = get_token_ids(llm.generate(PROMPTS, GREEDY)), []
    patch_run_step(monkeypatch, llm, lambda updates: sizes.append(len(updates)) or updates)
    with ThreadPoolExecutor(4) as pool:
        assert get_token_ids(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0], PROMPTS * 3)) == expected * 3
    assert max(sizes) > 1


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_interrupted_call_leaves_model_usable(llm, monkeypatch, fault):
    expected, caught = get_token_ids(llm.generate(PROMPTS, GREEDY)), threading.Event()

    def interrupt(updates):
        if fault is MemoryError:
            raise MemoryError
        if not caught.is_set():
            _thread.interrupt_main()
            caught.wait(30)
        return updates

    with monkeypatch.context() as patch:
        patch_run_step(patch, llm, interrupt)
        with pytest.raises(fault if fault is KeyboardInterrupt else LowbitError):
            llm.generate(PROMPTS, replace(GREEDY, max_tokens=None))
    caught.set()
    assert get_token_ids(llm.generate(PROMPTS, GREEDY)) == expected
    assert not llm.engine.has_requests


def test_dropping_stream_cancels_request(llm):
    next(llm.stream("hello", replace(GREEDY, max_tokens=None)))
    llm.generate("hello", SamplingParams(max_tokens=1))
    assert not llm.engine.has_requests


def test_close_and_garbage_collection_stop_threads(directory):
    before = set(threading.enumerate())
    with load_llm(directory) as llm:
        llm.generate("hello")
    with pytest.raises(LowbitError, match="closed"):
        llm.generate("hello")
    stream = load_llm(directory).stream("hello", GREEDY)
    gc.collect()
    assert len(list(stream)) == 24
    gc.collect()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("terminal", "use_tqdm"), [(True, True), (True, False), (False, True)])
def test_progress_is_shown_only_on_terminal(llm, monkeypatch, terminal, use_tqdm):
    class FakeStream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", FakeStream())
    llm.generate(["a", "b"], use_tqdm=use_tqdm)
    assert ("2/2" in sys.stderr.getvalue()) == (terminal and use_tqdm)


def test_token_id_list_is_accepted_as_prompt(llm):
    expected = get_token_ids(llm.generate([{"prompt_token_ids": [5, 6]}, {"prompt_token_ids": [7]}], GREEDY))
    assert get_token_ids(llm.generate([5, 6], GREEDY)) == expected[:1]
    assert get_token_ids(llm.generate([[5, 6], [7]], GREEDY)) == expected
    for prompt in (b"hello", 7, [5, "hello"]):
        with pytest.raises(LowbitError, match=r"token ids|integers"):
            llm.generate(prompt)


def test_forked_process_gets_spawn_hint(llm, monkeypatch):
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(LowbitError, match="spawn"):
        llm.generate("hello")


def test_prompts_share_one_copy_of_sampling_params(llm):
    params = SamplingParams(allowed_token_ids=[5, 6], bad_words=["zq"], structured_outputs={"regex": "a+"})
    first, second = llm.make_requests(["a", "b"], params)
    for name in ("params", "bad_sequences", "grammar", "client_id"):
        assert getattr(first, name) is getattr(second, name) is not None
    assert llm.make_request("a", params).client_id != first.client_id
    params.allowed_token_ids.append(7)
    assert first.params.allowed_token_ids == [5, 6]


def test_requests_and_updates_are_plain_data(llm):
    params = SamplingParams(structured_outputs={"regex": "[a-z]{5}"}, logprobs=2, prompt_logprobs=1, seed=0)
    request = llm.make_request("hello", params)
    copy = pickle.loads(pickle.dumps(request))
    expected, actual = (list(llm.client.iter_updates([item], is_streaming=True)) for item in (request, copy))
    data = pickle.dumps(actual)
    assert pickle.loads(data) == expected
    assert len("".join(update.text for update in actual)) == 5
    assert len(data) < 2000
