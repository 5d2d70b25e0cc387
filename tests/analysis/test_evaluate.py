import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from lowbit import LLM, LowbitError, cli
from lowbit.analysis import layerwise
from lowbit.analysis.evaluate import evaluate
from tests.support.chat_model import CORPUS, WEIGHTS, sentencepiece_tokenizer, write_chat_model
from tests.support.tiny import edit_tensors, tiny_prompt, transformers_logits, write_tiny

WINDOWS = np.stack([tiny_prompt(45, seed) for seed in range(3)])


def copy_with_noise(source, out):
    def add_noise(tensors):
        noise = torch.Generator().manual_seed(1)
        return {name: x * (1 + 0.1 * torch.randn(x.shape, generator=noise)) for name, x in sorted(tensors.items())}

    edit_tensors(shutil.copytree(source, out), add_noise)
    return out


def assert_metrics(report, logits, original_logits, windows):
    log_q, log_p = (torch.tensor(np.stack(x)).double().log_softmax(-1) for x in (logits, original_logits))
    kl = torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)
    next_token_ids = torch.tensor(windows[:, 1:])
    assert report.kl == pytest.approx(kl.mean().item(), rel=1e-3)
    assert report.kl_median == pytest.approx(kl.quantile(0.5).item(), rel=1e-3)
    assert report.top1_agreement == pytest.approx((log_q.argmax(-1) == log_p.argmax(-1)).double().mean().item())
    for perplexity, x in (report.perplexity, log_q), (report.original_perplexity, log_p):
        assert perplexity == pytest.approx(
            torch.nn.functional.nll_loss(x[:, :-1].mT, next_token_ids).exp().item(), rel=1e-4
        )


@pytest.mark.parametrize("family", ["llama", "granitemoe", "deepseek_v2", "gemma3_text", "lfm2"])
def test_evaluate_matches_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(layerwise, "STEP_TOKENS", 20)  # so that a window takes several steps
    original = write_tiny(tmp_path / "original", family)
    model = copy_with_noise(original, tmp_path / "model")
    report = evaluate(model, original, token_windows=WINDOWS, threads=1)
    assert_metrics(report, *([transformers_logits(f, w) for w in WINDOWS] for f in (model, original)), WINDOWS)
    with torch.no_grad():
        models = (transformers.AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32) for f in (model, original))
        a, b = (m(torch.tensor(WINDOWS), output_hidden_states=True).hidden_states[1] for m in models)
    assert len(report.block_errors) == 2
    assert report.block_errors[0] == pytest.approx(((a - b).norm() / b.norm()).item(), rel=1e-3)


@pytest.mark.parametrize("fixture", ["llama_awq_w4g128", "llama_ct_w8a8_static"])
def test_evaluate_compares_fast_path_with_reference_without_original(fixture):
    directory, logits = WEIGHTS.with_name(fixture), []
    for dtype in "auto", "float32":
        with LLM(directory, dtype=dtype, threads=1, max_model_len=64) as llm:
            logits.append([llm.logits({"prompt_token_ids": window.tolist()}) for window in WINDOWS])
    assert_metrics(evaluate(directory, token_windows=WINDOWS, threads=1), *logits, WINDOWS)


def test_evaluate_omits_block_errors_for_different_shapes(tmp_path):
    model, original = write_tiny(tmp_path / "a", num_hidden_layers=1, hidden_size=32), write_tiny(tmp_path / "b")
    report = evaluate(model, original, token_windows=WINDOWS[:1], threads=1)
    assert_metrics(report, *([transformers_logits(f, WINDOWS[0])] for f in (model, original)), WINDOWS[:1])
    assert report.block_errors == []


def test_eval_command_reads_built_in_text_or_file(tmp_path, capsys, monkeypatch):
    def report(*flags):
        assert cli.main(["eval", model, "--against", model, "--json", "--threads", "1", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr(cli, "set_up_streams", lambda: None)
    model = str(write_chat_model(tmp_path / "model"))
    built_in = report("--samples", "2", "--sequence-length", "40")
    assert (built_in["tokens"], built_in["kl"], built_in["top1_agreement"]) == (80, 0, 1)
    (tmp_path / "clean.txt").write_bytes(CORPUS.encode())
    (tmp_path / "windows.txt").write_bytes(CORPUS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert report("--text", str(tmp_path / "clean.txt")) == report("--text", str(tmp_path / "windows.txt"))


def test_evaluate_refuses_invalid_inputs(tmp_path):
    model, empty = write_chat_model(tmp_path / "model"), tmp_path / "empty.txt"
    empty.touch()
    for options, message in [
        ({"against": write_chat_model(tmp_path / "other", sentencepiece_tokenizer())}, "different tokenizers"),
        ({"against": write_tiny(tmp_path / "tiny")}, "vocabulary of 512 .* 131"),
        ({"text": empty}, "empty.txt has fewer than"),
        ({"text": tmp_path / "absent.txt"}, "Cannot read"),
        ({"samples": 0}, "--samples must be at least 1"),
        ({"sequence_length": 10**9}, "has a context of"),
        ({"token_windows": np.array([[1, 512]])}, "outside the vocabulary"),
    ]:
        with pytest.raises(LowbitError, match=message):
            evaluate(model, **options)
