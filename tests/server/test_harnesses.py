"""Third-party tools against the server: Prometheus, lm-eval and schemathesis."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tests.server.process import serving
from tests.support.chat_model import VOCAB_SIZE, write_tokenizer

NUM_EXAMPLES = 25
QUESTIONS = [
    {"text": "The harbour was", "endings": ["quiet that morning", "un café 🙂", "oranges"], "right": 0},
    {"text": "She wrote", "endings": ["storms", "1234 numbers", "a"], "right": 1},
]


def test_metrics_count_served_tokens(http):
    def read_samples():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {s.name: s.value for family in families for s in family.samples if s.labels.get("model_name") == "tiny"}

    before = read_samples()
    body = {"prompt": list(range(100, 170)), "max_tokens": 5, "ignore_eos": True}
    for n in (1, 2):
        http.post("/v1/completions", json=body | {"n": n, "stream": n == 2})
    after = read_samples()
    expected = {
        "vllm:prompt_tokens_total": 140,
        "vllm:generation_tokens_total": 15,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 12,
        "vllm:request_generation_tokens_sum": 15,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    idle = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert [after[f"vllm:{name}"] for name in idle] == [0, 0, 0]


def test_version_and_token_routes(http, chat_directory):
    assert http.get("/version").json() == {"version": version("lowbit")}
    ids = AutoTokenizer.from_pretrained(chat_directory).encode("a café")
    response = http.post("/tokenize", json={"model": "tiny", "prompt": "a café", "return_token_strs": True}).json()
    assert (response["tokens"], response["count"], response["max_model_len"]) == (ids, len(ids), 256)
    assert response["token_strs"][:2] == ["<s>", "a"]
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "<s>a café"}
    assert http.post("/detokenize", json={"tokens": [VOCAB_SIZE]}).status_code == 400


def test_lm_eval_log_likelihoods_match_transformers(tmp_path):
    directory = write_tokenizer(tmp_path / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCAB_SIZE, initializer_range=0.2, **sizes)).eval()
    model.save_pretrained(directory)
    (data := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "endings", "doc_to_target": "right"}
    (tmp_path / "own.yaml").write_text(json.dumps(task))

    with serving(directory, "--dtype", "float32", "--threads", 1) as server:
        arguments = f"model={directory},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", arguments]
        command += ["--tasks", tmp_path / "own.yaml", "--batch_size", "4", "--log_samples", "--output_path", tmp_path]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        result = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    tokenizer = AutoTokenizer.from_pretrained(directory)
    [samples] = tmp_path.rglob("samples_own*.jsonl")
    for sample, question in zip(map(json.loads, samples.read_text("utf-8").splitlines()), QUESTIONS, strict=True):
        start = len(tokenizer.encode(question["text"], add_special_tokens=False))
        for (score, _), ending in zip(sample["filtered_resps"], question["endings"], strict=True):
            ids = tokenizer.encode(f"{question['text']} {ending}", add_special_tokens=False)
            with torch.no_grad():
                rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            assert float(score) == pytest.approx(
                sum(rows[i - 1, ids[i]].item() for i in range(start, len(ids))), abs=1e-3
            )


def test_schemathesis_finds_no_500(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == 12
    for operation in operations:

        @seed(1)
        @settings(max_examples=NUM_EXAMPLES, suppress_health_check=list(HealthCheck))
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]))
        def check_case(case):
            assert case.call().status_code < 500
            if isinstance(case.body, dict):  # otherwise nearly all fail on the model name, or generate for long
                case.body |= {"model": "tiny", "max_tokens": 2}
                assert case.call().status_code < 500

        check_case()
