"""The command, its config file and `LLM` agree on the vLLM options that are ignored or refused."""

import pytest
import yaml

from lowbit.api.settings import Settings
from lowbit.cli.flags import add_model_flags, get_model_keywords
from lowbit.cli.parser import Parser
from lowbit.core.errors import LowbitError


def parse_config(directory, options):
    (directory / "config.yaml").write_text(yaml.safe_dump(options))
    add_model_flags(parser := Parser())
    parser.add_argument("--config")
    return parser.parse(["model", "--config", str(directory / "config.yaml")])


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 16, "distributed_executor_backend": "mp", "swap_space": 4},
        {"load_format": "auto", "tokenizer_mode": "auto", "task": "generate", "data_parallel_size": 1},
        {"trust_remote_code": True, "enable_chunked_prefill": False, "disable_log_requests": True},
        {"enable_lora": False, "lora_modules": [], "load_format": None},
    ],
)
def test_ignored_options_change_no_setting(tmp_path, options):
    assert Settings.from_keywords(options) == Settings()
    assert Settings.from_keywords(get_model_keywords(parse_config(tmp_path, options))) == Settings()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("data_parallel_size", 2),
        ("load_format", "dummy"),
        ("task", "embed"),
        ("tokenizer_mode", "mistral"),
        ("enable_lora", True),
        ("lora_modules", ["adapter=path"]),
    ],
)
def test_unsupported_option_is_refused_by_name(tmp_path, capsys, name, value):
    with pytest.raises(LowbitError, match=f"{name}=.* is not supported"):
        Settings.from_keywords({name: value})
    with pytest.raises(SystemExit, match="2"):
        parse_config(tmp_path, {name: value})
    assert f"--{name.replace('_', '-')} " in capsys.readouterr().err
