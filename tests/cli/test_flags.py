import shlex
import subprocess
import sys

import pytest

from lowbit.api import llm
from lowbit.cli import _COMMANDS
from lowbit.cli.commands import serve
from lowbit.cli.flags import load_llm
from lowbit.cli.parser import Parser


def parse_serve_flags(line):
    parser = Parser(prog="lowbit serve")
    serve.add_arguments(parser)
    return parser.parse(shlex.split(line))


@pytest.fixture
def get_keywords(monkeypatch):
    """Return a function from a command line to the keywords that `LLM` gets."""
    monkeypatch.setattr(llm, "LLM", lambda model, **keywords: {"model": model} | keywords)
    return lambda line, **overrides: {
        k: v for k, v in load_llm(parse_serve_flags(line), **overrides).items() if v is not None
    }


def test_flags_become_keywords(get_keywords):
    line = "--model a_b --max_model_len=32k -q awq --download_dir /my_data --no-enable_prefix_caching -tp 1 --seed 3"
    assert get_keywords(line, seed=4) == {
        "tensor_parallel_size": 1,
        "model": "a_b",
        "max_model_len": "32k",
        "quantization": "awq",
        "download_dir": "/my_data",
        "enable_prefix_caching": False,
        "seed": 4,
    }


@pytest.mark.parametrize(
    "syntax", [""" '{"image": 4, "video": 0}'""", " image=4,video=0", ".image 4 --limit_mm_per_prompt.video=0"]
)
def test_mapping_flag_accepts_three_syntaxes(get_keywords, syntax):
    assert get_keywords(f"--limit-mm-per-prompt{syntax} m")["limit_mm_per_prompt"] == {"image": 4, "video": 0}


def test_dotted_keys_nest_and_rope_scaling_overrides_config(get_keywords):
    line = """m --hf-overrides.text_config.a_b x --hf-overrides.text_config.c -1 --rope-scaling '{"factor": 2.0}'"""
    assert get_keywords(line)["hf_overrides"] == {"text_config": {"a_b": "x", "c": -1}, "rope_scaling": {"factor": 2}}


def test_command_line_overrides_config_file(get_keywords, tmp_path):
    (config := tmp_path / "my config.yaml").write_text(
        "model: a\nport: 9\nhost: '::'\nserved_model_name: [b, c]\napi-key: [d]\nenable-prefix-caching: false\n"
        "trust-remote-code: true\nquantization: awq\nlimit-mm-per-prompt: {image: 1, video: 2}\nseed: -3\nrevision:\n"
    )
    line = f"m --config '{config}' --port 8000 --api-key e -q gptq --limit-mm-per-prompt.image 5"
    args = parse_serve_flags(line)
    assert (args.port, args.host, args.served_model_name, args.api_key) == (8000, "::", ["b", "c"], ["e"])
    assert get_keywords(line) == {
        "model": "m",
        "quantization": "gptq",
        "seed": -3,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 5, "video": 2},
    }
    assert get_keywords(f"--config '{config}'")["model"] == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-length: 5", "Did you mean --max-model-len?"),
        ("api-keys:", "Did you mean --api-key?"),
        ("api_keys: []", "Did you mean --api-key?"),
        ("api key: secret", "Did you mean --api-key?"),
        ("hf-override.a:", "Did you mean --hf-overrides?"),
        ("ssl-certfile:\nssl-keyfile:", "ssl-certfile in --config is empty"),
        ("ssl-certfile: a.pem\nssl_keyfile: ''", "ssl_keyfile in --config is empty"),
        ("- port", "must hold lines"),
        ("port: [1, 2]", "one value"),
        ("port: 1\napi-key: 'secret", "not valid YAML at line 2"),
        ("hf-overrides: &a {b: *a}", "hf-overrides"),
    ],
)
def test_invalid_config_file_is_refused(capsys, tmp_path, text, message):
    (config := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        parse_serve_flags(f"m --config '{config}'")
    errors = capsys.readouterr().err
    assert (message in errors, "secret" in errors) == (True, False)


def test_host_defaults_to_loopback():
    assert (parse_serve_flags("m").host, parse_serve_flags("m").port) == ("127.0.0.1", 8000)
    assert (parse_serve_flags("m --host 0.0.0.0").host, parse_serve_flags("m --port 80").port) == ("0.0.0.0", 80)


@pytest.mark.parametrize(
    "flag", ["--trust-remote-code", "--uvicorn-log-level info", "--enable-auto-tool-choice", "--enable_chunked_prefill"]
)
def test_ignored_flag_logs_one_notice(get_keywords, caplog, flag):
    caplog.set_level("INFO", "lowbit")
    assert get_keywords(f"{flag} m") == {"model": "m"}
    [notice] = caplog.messages
    assert notice.startswith(flag.replace("_", "-")[:15])
    assert "has no effect" in notice


def test_rope_flags_merge_into_hf_overrides(get_keywords):
    keywords = get_keywords("m --rope-theta 1e6 --rope-scaling factor=2 --hf-overrides vocab_size=8")
    assert keywords["hf_overrides"] == {"vocab_size": 8, "rope_scaling": {"factor": 2}, "rope_theta": 1e6}


def test_accelerator_flags_become_keywords(get_keywords):
    keywords = get_keywords("m --enforce_eager --gpu-memory-utilization 0.8")
    assert keywords == {"model": "m", "enforce_eager": True, "gpu_memory_utilization": 0.8}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-model-length 5", "Did you mean --max-model-len?"),
        ("m --max-model 5", "Did you mean --max-model-len?"),
        ("m --enable-lora", "--enable-lora is not supported"),
        ("m --data_parallel_size 2", "--data-parallel-size 2 is not supported"),
        ("m --hf-overrides [1]", "--hf-overrides takes JSON"),
        ("m --hf-overrides.rope_theta", "needs a value"),
        ("m --dtype.kind float32", "--dtype takes no keys"),
        ("m --config absent.yaml", "absent.yaml"),
        ("m extra", "unexpected argument 'extra'"),
    ],
)
def test_unsupported_flags_are_refused_by_name(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parse_serve_flags(line)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], *([name] for name in _COMMANDS)])
def test_help_imports_no_slow_module(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lowbit", *command, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: lowbit")
    assert "argparse" in imported
    assert not imported & {
        "numpy",
        "numba",
        "fastapi",
        "tokenizers",
        "huggingface_hub",
        "rich",
        "torch",
        "pydantic_core",
    }
